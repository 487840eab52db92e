"""Messages and whole replies in the Chat Completions format, as mappings or as objects with attributes."""

from collections.abc import Iterable, Mapping
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage, ToolRequest, ToolResult
from eventbus._reading.usage import field_at, openai_usage, reported_cost
from eventbus._reading.values import read_or, text_or_none, tool_request


def chat_messages(messages: Iterable[object]) -> list[Message]:
    """A request's messages. One that cannot be read is left out, with a warning."""
    return [message for fields in messages if (message := read_or(None, "a request's message", _message, fields))]


def _message(fields: object) -> Message:
    content, call_id = field_at(fields, "content") or "", field_at(fields, "tool_call_id")
    result = ToolResult(content, call_id) if call_id else None
    role, requests = field_at(fields, "role"), _tool_requests(fields)
    if not (role or content or requests):
        raise ValueError("not a message")
    return Message(content, role or "assistant", requests, result)


def _tool_requests(message: object) -> list[ToolRequest]:
    legacy = field_at(message, "function_call")
    requests = []
    for call in [{"function": legacy}] if legacy else field_at(message, "tool_calls") or ():
        function = field_at(call, "function") or field_at(call, "custom")
        arguments = field_at(function, "arguments") or field_at(function, "input")
        requests.append(tool_request(field_at(function, "name"), arguments, field_at(call, "id")))
    return requests


def chat_completion(reply: object) -> LlmCompletion:
    """A whole reply, with its usage, tier, reported cost and reasoning. A legacy completion is read too."""
    first, *others = field_at(reply, "choices") or [None]
    usage = field_at(reply, "usage") or field_at(reply, "x_groq", "usage")
    message = field_at(first, "message")
    counts, hosted = openai_usage(usage), read_or(None, "a reply's hosted tool calls", _hosted_calls, message)
    return LlmCompletion(
        _reply_of(first),
        # Hosted tools have fees that no list has, so totals show the doubt.
        counts + TokenUsage(details={"executed_tools": len(hosted)}) if counts and hosted else counts,
        text_or_none(field_at(first, "finish_reason")),
        text_or_none(field_at(reply, "model")),
        text_or_none(field_at(reply, "id")),
        [_reply_of(choice) for choice in others],
        service_tier=text_or_none(field_at(reply, "service_tier")),
        reported_cost=reported_cost(usage),
        reasoning=read_or(None, "a reply's reasoning", _reasoning, message),
        hosted_tool_calls=hosted,
        alternative_finish_reasons=[text_or_none(field_at(each, "finish_reason")) or "unknown" for each in others]
        or None,
    )


def _reply_of(choice: object) -> Message:
    message = field_at(choice, "message")
    content = field_at(message, "content") or field_at(choice, "text")
    text = content if type(content) is str else str(Message(content or ""))  # some servers send a list of parts
    refusal = field_at(message, "refusal")
    return Message(text, "assistant", _tool_requests(message), extra={"refusal": refusal} if refusal else None)


def _reasoning(message: object) -> str | None:
    for name in ("reasoning_content", "reasoning"):
        if text := text_or_none(field_at(message, name)):
            return text
    content: Any = field_at(message, "content")
    parts = content if isinstance(content, list) else ()
    thoughts = [part["thinking"] for part in parts if isinstance(part, Mapping) and part.get("thinking")]
    return "".join(str(Message(thought)) for thought in thoughts) or None


def _hosted_calls(message: object) -> list[ToolRequest] | None:
    """Groq lists the tools that it ran itself."""
    calls = field_at(message, "executed_tools") or ()
    return [tool_request(field_at(call, "type"), field_at(call, "arguments"), None) for call in calls] or None
