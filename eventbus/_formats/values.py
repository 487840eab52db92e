"""Reading other libraries' data, which may have any shape: fields, settings, tools, and usage objects."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping
from decimal import Context, Decimal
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
_MAX_COUNT = 10**15
_MEDIA = ("audio", "image", "video")


def read_or(fallback: _Value, what: str, read: Callable[..., _Value], *args: Any) -> _Value:
    """Data that an adapter cannot read must not break the call that it observes."""
    try:
        return read(*args)
    except Exception as error:
        warn_unreadable(what, error)
        return fallback


def text_or_none(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def listed(value: Any) -> list[Any]:
    """One value may stand in place of a list."""
    return value if isinstance(value, list) else [value] if value else []


def field_at(data: Any, *path: str) -> Any:
    """A nested key or attribute, or None."""
    for name in path:
        if data is None:
            break
        data = data.get(name) if type(data) is dict or isinstance(data, Mapping) else getattr(data, name, None)
    return data


def count_at(data: object, *path: str) -> int | None:
    count = field_at(data, *path)
    return count if type(count) is int and count >= 0 else None


def json_object(text: str | bytes | bytearray) -> dict[str, Any] | None:
    """None for any other JSON, and for what is no JSON."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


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
    if isinstance(args, str) and (parsed := json_object(args)) is not None:
        args = parsed
    if not isinstance(args, Mapping):
        args = {"arguments": args}
    call = text_or_none(name) or "unknown", args
    return ToolRequest(*call, request_id) if isinstance(request_id, str) and request_id else ToolRequest(*call)


def _first(data: object, *names: str) -> Any:
    for name in names:
        if (value := field_at(data, name)) is not None:
            break
    return value


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _MAX_COUNT


def _count(value: Any) -> int | None:
    return int(value) if _is_amount(value) and value == int(value) else None


def _counts(whole: object, parts: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
    """A malformed part makes the whole unknown too, as a price without that part would be wrong."""
    counts = {name: _count(part) for name, part in parts.items() if part is not None}
    return (None, {}) if None in counts.values() else (_count(whole), counts)


def _usage(whole_input: int | None, output: int | None, parts: dict[str, Any]) -> TokenUsage | None:
    named = [parts.pop(name, None) for name in ("cached", "written", "reasoning")]
    return usage_or_none(whole_input, output, *named, details=parts)


def openai_usage(usage: object) -> TokenUsage | None:
    """From the `usage` of Chat Completions, Responses or another of OpenAI's APIs, or of a compatible server.

    A count that is malformed is unknown.
    """
    if usage is None:
        return None
    if _is_amount(seconds := field_at(usage, "seconds")):
        return usage_or_none(0, 0, details={"audio_seconds": seconds, "input_audio_seconds": seconds})
    whole_input, inputs = _counts(_first(usage, "prompt_tokens", "input_tokens"), _input_parts(usage))
    output, outputs = _counts(_first(usage, "completion_tokens", "output_tokens"), _output_parts(usage))
    total = _count(field_at(usage, "total_tokens"))
    if _is_amount(seconds := field_at(usage, "prompt_audio_seconds")) and seconds:
        # Mistral bills audio by the second, and counts its tokens only in the total.
        inputs |= {"audio_seconds": seconds, "input_audio_seconds": seconds, "input_audio_tokens": None}
    elif total and whole_input is not None and output is not None and (surplus := total - whole_input - output) > 0:
        # Some providers count thinking, or the cache, only in the total.
        if surplus == inputs.get("cached", 0) + inputs.get("written", 0) != outputs.get("reasoning"):
            whole_input += surplus
        else:
            output += surplus
            outputs["reasoning"] = outputs.get("reasoning") or surplus
    if not total and output is not None and outputs.get("reasoning", 0) > output:
        output = None
    return _usage(whole_input, output, inputs | outputs)


def _input_parts(usage: object) -> dict[str, Any]:
    details = _first(usage, "prompt_tokens_details", "input_tokens_details", "input_token_details")
    cached = field_at(details, "cached_tokens")
    if cached is None:
        cached = _first(usage, "prompt_cache_hit_tokens", "num_cached_tokens", "cached_tokens")
    return {
        "cached": cached,
        "written": field_at(details, "cache_write_tokens"),
        "cache_write_12h_tokens": field_at(details, "cache_write_tokens_details", "ttl_12h_tokens"),
        **{f"input_{medium}_tokens": field_at(details, f"{medium}_tokens") for medium in (_MEDIA if details else ())},
    }


def _output_parts(usage: object) -> dict[str, Any]:
    details = _first(usage, "completion_tokens_details", "output_tokens_details", "output_token_details")
    return {
        "reasoning": field_at(usage if details is None else details, "reasoning_tokens"),
        "web_searches": field_at(_first(usage, "server_tool_use_details", "server_tool_use"), "web_search_requests"),
        **{f"output_{medium}_tokens": field_at(details, f"{medium}_tokens") for medium in (_MEDIA if details else ())},
    }


def anthropic_usage(usage: object) -> TokenUsage | None:
    """From the `usage` of Anthropic's Messages, or from one of its `iterations`, which this does not add in."""
    fresh, inputs = _counts(
        field_at(usage, "input_tokens"),
        {
            "cached": field_at(usage, "cache_read_input_tokens"),
            "written": field_at(usage, "cache_creation_input_tokens"),
            "cache_write_1h_tokens": field_at(usage, "cache_creation", "ephemeral_1h_input_tokens"),
        },
    )
    output, outputs = _counts(
        field_at(usage, "output_tokens"),
        {
            "reasoning": field_at(usage, "output_tokens_details", "thinking_tokens"),
            "web_searches": field_at(usage, "server_tool_use", "web_search_requests"),
        },
    )
    whole_input = None if fresh is None else sum_known(fresh, inputs.get("cached"), inputs.get("written"))
    return _usage(whole_input, output, inputs | outputs)


def in_a_region(usage: TokenUsage) -> TokenUsage:
    """Mark a request that was kept in one region. No list has a rate for that, so totals show the doubt."""
    return usage if "regional_requests" in usage.details else usage + TokenUsage(details={"regional_requests": 1})


def reported_cost(usage: object) -> Decimal | None:
    """The US dollars that a usage object says were charged, as OpenRouter's and xAI's do."""
    if _is_amount(ticks := field_at(usage, "cost_in_usd_ticks")):
        return Decimal(f"{int(ticks)}e-10")
    cost = field_at(usage, "cost")
    amounts = [field_at(cost, "total_cost") if isinstance(cost, Mapping) else cost]
    if field_at(usage, "is_byok") is True:  # `cost` is only the router's fee, and the user's own key pays the rest
        amounts.append(field_at(usage, "cost_details", "upstream_inference_cost"))
    if not all(map(_is_amount, amounts)):
        return None
    first, *others = (Decimal(str(amount)) for amount in amounts)
    total = Context().add(first, *others) if others else first
    return total if total < _MAX_COUNT else None


def cost_in_headers(headers: Mapping[str, str]) -> Decimal | None:
    """What LiteLLM's proxy says that it charged. It says 0 for a model that it has no price for."""
    try:
        cost = Decimal(headers.get("x-litellm-response-cost") or 0)
        return cost if 0 < cost < _MAX_COUNT else None
    except ArithmeticError:
        return None
