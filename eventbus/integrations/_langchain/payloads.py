"""Turns LangChain's messages, results and documents into the catalogue's payloads."""

from collections.abc import Mapping
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import Generation, LLMResult

from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, ToolResult
from eventbus.adapters import (
    count_at,
    settings_of,
    sum_known,
    text_or_none,
    tool_request,
    tools_of,
    usage_or_none,
)

# A run that sent no request of its own is known to have used nothing.
NO_TOKENS = TokenUsage(0, 0)

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}
_PROVIDERS = {"azure": "azure.ai.openai", "amazon_bedrock": "aws.bedrock", "google_vertexai": "gcp.vertex_ai"}


def model_of(name: str, metadata: Mapping[str, Any], params: Mapping[str, Any]) -> LlmModel:
    names = (metadata.get("ls_model_name"), params.get("model"), params.get("model_name"))
    provider = text_or_none(metadata.get("ls_provider"))
    return LlmModel(next(filter(text_or_none, names), None) or name, provider and _PROVIDERS.get(provider, provider))


def prompt_of(content: str | list[BaseMessage], params: Mapping[str, Any]) -> Prompt:
    messages = content if isinstance(content, str) else list(map(message_of, content))
    return Prompt(messages, tools_of(params), settings_of(params))


def message_of(message: BaseMessage) -> Message:
    roles = (role for cls, role in _ROLES.items() if isinstance(message, cls))
    role = next(roles, None) or getattr(message, "role", message.type)
    calls = [*getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())]
    requests = [tool_request(call.get("name"), call.get("args"), call.get("id")) for call in calls]
    result = ToolResult(message.content, message.tool_call_id) if isinstance(message, ToolMessage) else None
    return Message(message.content, role, requests, result)


def plain(value: object, depth: int = 2) -> object:
    """Replace the messages and documents in a run's input or output, as deep as a graph's state holds them."""
    if isinstance(value, BaseMessage):
        return message_of(value)
    if isinstance(value, Document):
        return {"id": value.id, "page_content": value.page_content, "metadata": dict(value.metadata)}
    if depth and type(value) is dict:
        return {key: plain(item, depth - 1) for key, item in value.items()}
    if depth and type(value) is list:
        return [plain(item, depth - 1) for item in value]
    return value


def text_of(token: object) -> str:
    if isinstance(token, list):
        return "".join(map(text_of, token))
    if isinstance(token, Mapping) and token.get("type") in ("text", "text-delta"):
        token = token.get("text")
    return token if isinstance(token, str) else ""


def completion_of(result: LLMResult | None) -> LlmCompletion | None:
    if result is None or not result.generations or not result.generations[0]:
        return None
    first, *others = result.generations[0]
    message = getattr(first, "message", None)
    details = {
        **(result.llm_output or {}),
        **(first.generation_info or {}),
        **getattr(message, "response_metadata", {}),
    }

    def detail(*keys: str) -> str | None:
        return next(filter(None, (text_or_none(details.get(key)) for key in keys)), None)

    # Each choice repeats the usage of the whole request.
    usage = _usage(getattr(message, "usage_metadata", None), details.get("token_usage"))
    reason, model_id = detail("finish_reason", "stop_reason", "status"), detail("model_name", "model")
    reasons = [text_or_none((other.generation_info or {}).get("finish_reason")) or "unknown" for other in others]
    replies = list(map(_reply, others))
    return LlmCompletion(
        _reply(first), usage, reason, model_id, detail("id"), replies, alternative_finish_reasons=reasons or None
    )


def _reply(generation: Generation) -> Message:
    message = getattr(generation, "message", None)
    return Message(generation.text, "assistant") if message is None else message_of(message)


def _usage(usage: Mapping[str, Any] | None, legacy: object) -> TokenUsage | None:
    if not usage:
        return usage_or_none(count_at(legacy, "prompt_tokens"), count_at(legacy, "completion_tokens"))
    if usage.get("total_cost") == 0:  # how LangChain marks a reply from its cache, which keeps the old counts
        return NO_TOKENS
    inputs, outputs = usage.get("input_token_details") or {}, usage.get("output_token_details") or {}
    written = _detail(inputs, "cache_creation")
    by_lifetime = sum_known(_detail(inputs, "ephemeral_5m_input_tokens"), _detail(inputs, "ephemeral_1h_input_tokens"))
    return usage_or_none(
        count_at(usage, "input_tokens"),
        count_at(usage, "output_tokens"),
        _detail(inputs, "cache_read"),
        written or sum_known(written, by_lifetime),
        _detail(outputs, "reasoning"),
    )


def _detail(details: Mapping[str, Any], name: str) -> int | None:
    """A service tier may prefix the key."""
    return sum_known(*(count_at(details, f"{tier}{name}") for tier in ("", "priority_", "flex_")))
