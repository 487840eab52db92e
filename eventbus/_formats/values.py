"""Helpers for reading other libraries' data, which may have any shape."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from eventbus import LlmCompletion, TokenUsage, Tool, ToolRequest
from eventbus._support.log import warn_unreadable

_Value = TypeVar("_Value")

# Only these are recorded, because other request fields can hold credentials, such as an MCP server's token.
_SETTINGS = frozenset(
    "frequency_penalty max_completion_tokens max_output_tokens max_tokens n output_config output_format "
    "parallel_tool_calls presence_penalty reasoning reasoning_effort response_format seed service_tier speed stop "
    "stop_sequences stream temperature text thinking tool_choice top_k top_p verbosity".split()
)
# Frameworks pass on the settings that they have no field for in these. The tier is wanted, as it sets the price.
_EXTRAS = ("model_kwargs", "extra_args", "extra_body")

# The text fields that a stream sends bit by bit. Any other value comes whole, or is repeated.
_IN_PIECES = frozenset(
    "arguments data input reasoning reasoning_content refusal summary text thinking tool_plan transcript".split()
)


def read_or(fallback: _Value, what: str, read: Callable[..., _Value], *args: Any) -> _Value:
    """Data that an adapter cannot read must not break the call that it observes."""
    try:
        return read(*args)
    except Exception as error:
        warn_unreadable(what, error)
        return fallback


def text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def count_at(data: object, *path: str) -> int | None:
    for key in path:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data if type(data) is int and data >= 0 else None


def sum_known(*counts: int | None) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def usage_or_none(*counts: Any, details: Mapping[str, float | None] | None = None) -> TokenUsage | None:
    """Takes the counts in `TokenUsage`'s order. Details that are unknown or 0 are left out."""
    billed = {name: count for name, count in (details or {}).items() if count}
    return None if sum_known(*counts) is None and not billed else TokenUsage(*counts, details=billed)  # type: ignore[misc]


def cut_short(reply: LlmCompletion) -> LlmCompletion:
    """What a reply that ended early keeps. Its output counts were running totals, and the model may have gone on."""
    usage = reply.token_usage
    kept = usage and usage_or_none(usage.input_tokens, None, usage.cached_tokens, usage.cache_write_tokens)
    return reply._with(token_usage=kept, reported_cost=None)


def plain(value: Any) -> Any:
    """A library's pydantic objects as the JSON data that they were made from."""
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.model_dump(exclude_none=True, warnings=False) if hasattr(value, "model_dump") else value


def joined(pieces: list[Any], name: str = "") -> Any:
    """One value from the pieces in which a stream sent it. In lists, neighbours of one kind continue a text."""
    kinds = set(map(type, pieces)) if len(pieces) > 1 else None
    if kinds == {dict}:
        fields: dict[str, list[Any]] = {}
        for piece in pieces:
            for key, value in piece.items():
                if value is not None:
                    fields.setdefault(key, []).append(value)
        return {key: joined(values, key) for key, values in fields.items()}
    if kinds == {list}:
        return [joined(list(group)) for _, group in itertools.groupby(itertools.chain(*pieces), _kind_of_text)]
    return "".join(pieces) if kinds == {str} and name in _IN_PIECES else next(filter(None, pieces[::-1]), pieces[-1])


def _kind_of_text(part: Any) -> object:
    """Equal for parts that may be joined. One with a signature and no number stays by itself."""
    if not isinstance(part, dict) or part.keys().isdisjoint(("text", "thinking", "summary", "signature")):
        return object()
    is_bare = part.keys() <= {"type", "text", "thinking", "thought", "closed"}
    return (part.get("type"), part.get("index"), part.get("thought")) if is_bare or "index" in part else object()


def settings_of(request: Mapping[str, Any]) -> dict[str, Any] | None:
    settings = {key: value for key, value in request.items() if key in _SETTINGS and value is not None}
    for extras in filter(None, map(request.get, _EXTRAS)):
        if isinstance(extras, Mapping):
            settings |= {key: extras[key] for key in ("service_tier", "speed") if extras.get(key)}
    if isinstance(reply_class := settings.get("response_format"), type) and hasattr(reply_class, "model_json_schema"):
        settings["response_format"] = read_or(None, "a reply's schema", _schema_of, reply_class)
    return settings or None


@functools.lru_cache(maxsize=128)
def _schema_of(pydantic_class: Any) -> object:
    """The model is sent the schema, so a limit must know its size. pydantic takes milliseconds to build one."""
    return pydantic_class.model_json_schema()


def tools_of(request: Mapping[str, Any]) -> list[Tool]:
    """Names, descriptions and schemas only: a hosted tool's definition can hold headers."""
    definitions = [*(request.get("tools") or ()), *(request.get("functions") or ())]
    return [tool for definition in definitions if (tool := read_or(None, "a tool's definition", _tool, definition))]


def _tool(definition: Mapping[str, Any]) -> Tool:
    fields = definition.get("function") or definition.get("custom") or definition
    schema = fields.get("parameters") or fields.get("input_schema")
    return Tool(fields.get("name") or fields["type"], fields.get("description"), schema)


def tool_request(name: object, arguments: object, request_id: object) -> ToolRequest:
    """`arguments` is a mapping or JSON text. What is not a JSON object is kept under the key "arguments"."""
    args = arguments or {}
    if isinstance(args, str):
        args = _json_object(args)
    if not isinstance(args, Mapping):
        args = {"arguments": args}
    name = text_or_none(name) or "unknown"
    return (
        ToolRequest(name, args, request_id) if isinstance(request_id, str) and request_id else ToolRequest(name, args)
    )


def _json_object(text: str) -> object:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return text
    return parsed if isinstance(parsed, dict) else text
