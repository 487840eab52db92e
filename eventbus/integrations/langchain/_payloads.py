"""Turns LangChain's models, messages, results and documents into the catalogue's payloads."""

import functools
import os
from collections.abc import Mapping
from typing import Any, cast

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import Generation, LLMResult

from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, ToolResult
from eventbus._formats.providers import unless_zero
from eventbus._formats.values import sum_known, text_or_none, usage_or_none
from eventbus.adapters import field_at, openai_usage, prefixed_model, settings_of, tool_request, tools_of

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}
_PROVIDERS = {"amazon_bedrock": "aws.bedrock", "google_genai": "gcp.gemini", "google_vertexai": "gcp.vertex_ai"}
_URL_FIELDS = ("openai_api_base", "anthropic_api_url", "api_base", "base_url")


def model_of(name: str, metadata: Mapping[str, Any], params: Mapping[str, Any], serialized: object) -> LlmModel:
    names = (metadata.get("ls_model_name"), params.get("model"), params.get("model_name"))
    provider = provider_for(field_at(serialized, "kwargs"), text_or_none(metadata.get("ls_provider")))
    return LlmModel(next(filter(text_or_none, names), None) or name, provider)


def provider_for(model: object, named: str | None) -> str | None:
    """The host that a model's fields point at knows better than its class: `ChatOpenAI` serves many providers."""
    url = next(filter(None, (field_at(model, name) for name in _URL_FIELDS)), None)
    if url is None and named == "openai":
        url = os.environ.get("OPENAI_BASE_URL")  # LangChain leaves this one to the SDK
    return prefixed_model("", url, _PROVIDERS.get(named or "", named)).provider


def prompt_of(content: str | list[BaseMessage], params: Mapping[str, Any]) -> Prompt:
    messages = content if isinstance(content, str) else list(map(message_of, content))
    return Prompt(messages, tools_of(params), settings_of(params))


@functools.lru_cache(maxsize=256)
def _role_of(cls: type) -> str | None:
    return next((role for base, role in _ROLES.items() if issubclass(cls, base)), None)


def message_of(message: BaseMessage) -> Message:
    # On a Pydantic model, both `isinstance` and a missing attribute are slow.
    fields, role = vars(message), _role_of(type(message))
    calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
    requests = tuple([tool_request(call.get("name"), call.get("args"), call.get("id")) for call in calls])
    result = ToolResult(message.content, fields["tool_call_id"]) if role == "tool" else None
    return Message(message.content, role or fields.get("role", message.type), requests, result)


def completion_of(result: LLMResult, saw_request: bool) -> LlmCompletion:
    """With `saw_request`, the wire gives the finish reason, and the reasoning, which LangChain is slow to extract."""
    first, *others = result.generations[0]
    message = getattr(first, "message", None)
    fields = {**(result.llm_output or {}), **(first.generation_info or {}), **getattr(message, "response_metadata", {})}
    has_blocks = message is not None and (not isinstance(message.content, str) or message.additional_kwargs)
    blocks = message.content_blocks if message and has_blocks and not saw_request else ()
    thoughts = [block.get("reasoning") for block in blocks if block["type"] == "reasoning"]
    reasons = [field_at(other.generation_info, "finish_reason") for other in others]
    return LlmCompletion(
        _said(first),
        _usage(getattr(message, "usage_metadata", None), fields.get("token_usage")),
        None if saw_request else text_or_none(fields.get("finish_reason") or fields.get("stop_reason")),
        text_or_none(fields.get("model_name") or fields.get("model")),
        text_or_none(fields.get("id")),
        list(map(_said, others)),
        service_tier=text_or_none(fields.get("service_tier")),
        reasoning="".join(filter(text_or_none, thoughts)) or None,
        alternative_finish_reasons=[text_or_none(reason) or "unknown" for reason in reasons] or None,
    )


def _said(generation: Generation) -> Message:
    message = getattr(generation, "message", None)
    return Message(generation.text, "assistant") if message is None else message_of(message)


def _usage(counts: Mapping[str, Any] | None, providers_own: object) -> TokenUsage | None:
    """`counts` is a message's `usage_metadata`. A model of plain text has only the provider's own object."""
    if not counts:
        return unless_zero(openai_usage(providers_own))
    if counts.get("total_cost") == 0:  # LangChain's cache marks a reply so, and keeps its old counts
        return TokenUsage(0, 0)
    inputs, outputs = (
        {name.removeprefix("priority_").removeprefix("flex_"): count for name, count in (parts or {}).items()}
        for parts in map(counts.get, ("input_token_details", "output_token_details"))
    )
    hour_long = inputs.get("ephemeral_1h_input_tokens")
    written = inputs.get("cache_creation") or sum_known(hour_long, inputs.get("ephemeral_5m_input_tokens"))
    whole = counts.get("input_tokens") or None, counts.get("output_tokens")  # it writes 0 for a count that it lacks
    audio = {"input_audio_tokens": inputs.get("audio"), "output_audio_tokens": outputs.get("audio")}
    parts = inputs.get("cache_read"), written or inputs.get("cache_creation"), outputs.get("reasoning")
    return unless_zero(usage_or_none(*whole, *parts, details={**audio, "cache_write_1h_tokens": hour_long}))


def plain(value: object, depth: int = 2) -> object:
    """Replace the messages and documents in a run's input or output, as deep as a graph's state holds them."""
    if type(value) is dict:
        return {key: plain(item, depth - 1) for key, item in value.items()} if depth else value
    if type(value) is list:
        return [plain(item, depth - 1) for item in value] if depth else value
    if BaseMessage in type(value).__mro__:
        return message_of(cast(BaseMessage, value))
    if type(value) is not str and isinstance(value, Document):
        return {"id": value.id, "page_content": value.page_content, "metadata": dict(value.metadata)}
    return value


def text_of(token: object) -> str:
    if isinstance(token, list):
        return "".join(map(text_of, token))
    if isinstance(token, Mapping) and token.get("type") in ("text", "text-delta"):
        token = token.get("text")
    return token if isinstance(token, str) else ""
