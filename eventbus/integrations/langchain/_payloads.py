"""Turns LangChain's models, messages and documents into the catalogue's payloads."""

import functools
import os
from collections.abc import Mapping
from typing import Any, cast

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage

from eventbus import LlmModel, Message, Prompt, ToolResult
from eventbus._formats.values import text_or_none
from eventbus.adapters import field_at, provider_of, settings_of, tool_request, tools_of

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "amazon_bedrock": "aws.bedrock",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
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
    return (provider_of(url) if url else None) or (named and _PROVIDERS.get(named, named))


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
