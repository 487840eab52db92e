"""Prompts and whole replies in the Responses format, as mappings or as objects with attributes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage, ToolRequest, ToolResult
from eventbus._reading.usage import field_at, openai_usage, reported_cost
from eventbus._reading.values import read_or, text_or_none, tool_request

# The calls that the client runs. The provider runs every other kind.
_CLIENT_CALLS = "function_call custom_tool_call computer_call local_shell_call shell_call apply_patch_call".split()
# The hosted tools that have a fee, and the details that count them.
_FEES = {
    "web_search_call": "web_searches",
    "file_search_call": "storage_searches",
    "code_interpreter_call": "code_executions",
    "shell_call": "code_executions",
    "image_generation_call": "image_generations",
}


def responses_messages(instructions: object, items: object) -> list[Message]:
    """A request's instructions and input. An item that cannot be read is left out, with a warning."""
    messages = [Message(instructions, "system")] if isinstance(instructions, str) and instructions else []
    if not isinstance(items, list | tuple):  # an iterator is for the library to consume
        return [*messages, Message(items)] if isinstance(items, str) else messages
    return messages + [message for item in items if (message := read_or(None, "a request's message", _message, item))]


def _message(item: object) -> Message:
    kind = field_at(item, "type") or ""
    if kind in _CLIENT_CALLS:
        return Message("", "assistant", [responses_tool_request(item)])
    if kind.endswith("_call_output"):
        output = field_at(item, "output")
        content = output if isinstance(output, str | list) else [output]
        return Message(content, "tool", tool_result=ToolResult(output, field_at(item, "call_id")))
    if role := field_at(item, "role"):
        return Message(field_at(item, "content") or "", role)
    return Message([item], "assistant")  # reasoning, or the work of a hosted tool


def responses_tool_request(item: object, name: str | None = None) -> ToolRequest:
    """The call that an item asks for. One with no name, such as a `shell_call`, is named for its type."""
    name = name or field_at(item, "name") or str(field_at(item, "type")).removesuffix("_call")
    fields = ("arguments", "input", "action", "actions", "operation")
    arguments: Any = next(filter(None, (field_at(item, field) for field in fields)), None)
    if hasattr(arguments, "model_dump"):
        arguments = arguments.model_dump(exclude_none=True, warnings=False)
    return tool_request(name, arguments, field_at(item, "call_id") or field_at(item, "id"))


def responses_completion(reply: object) -> LlmCompletion:
    """A whole reply, with its usage, tier, reported cost, reasoning and hosted tool calls."""
    texts: list[str] = []
    refusals: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolRequest] = []
    hosted: list[object] = []
    for item in field_at(reply, "output") or ():
        kind = field_at(item, "type") or ""
        if kind == "message":
            texts += _texts(field_at(item, "content"), "text")
            refusals += _texts(field_at(item, "content"), "refusal")
        elif kind == "reasoning":
            thoughts += _texts(field_at(item, "content") or field_at(item, "summary"), "text")
        elif kind in _CLIENT_CALLS and not _is_hosted_shell(item):
            calls.append(responses_tool_request(item))
        elif kind.endswith("_call"):
            hosted.append(item)
    usage = openai_usage(reported := field_at(reply, "usage"))
    if usage and (fees := hosted_tool_fees(reply, hosted)):
        usage += TokenUsage(details={name: count for name, count in fees.items() if name not in usage.details})
    reason = field_at(reply, "incomplete_details", "reason") or field_at(reply, "status")
    reason = {"max_output_tokens": "length", "completed": "tool_calls" if calls else reason}.get(reason, reason)
    return LlmCompletion(
        Message("".join(texts), "assistant", calls, extra={"refusal": "".join(refusals)} if refusals else None),
        usage,
        text_or_none(reason),
        text_or_none(field_at(reply, "model")),
        text_or_none(field_at(reply, "id")),
        service_tier=text_or_none(field_at(reply, "service_tier")),
        reported_cost=reported_cost(reported),
        reasoning="".join(thoughts) or None,
        hosted_tool_calls=[responses_tool_request(item) for item in hosted] or None,
    )


def hosted_tool_fees(reply: object, hosted: Iterable[object]) -> Counter[str]:
    """What is billed for those of a reply's items that the provider ran itself, under the names of usage details."""
    fees = Counter(_FEES[field_at(item, "type")] for item in hosted if _has_fee(item))
    if type(searches := field_at(reply, "tool_usage", "web_search", "num_requests")) is int and searches >= 0:
        fees["web_searches"] = searches
    return +fees


def _has_fee(item: object) -> bool:
    """Opening a page that a search found has none."""
    is_browsing = field_at(item, "action", "type") in ("open_page", "find_in_page", "find")
    return field_at(item, "type") in _FEES and field_at(item, "status") != "failed" and not is_browsing


def _is_hosted_shell(item: object) -> bool:
    return str(field_at(item, "environment", "type")).startswith("container")


def _texts(parts: Any, name: str) -> list[str]:
    return [text for part in parts or () if (text := text_or_none(field_at(part, name)))]
