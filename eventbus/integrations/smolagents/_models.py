"""The calls of a smolagents model."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from eventbus import LlmCompletion, LlmModel, LlmSpanBlock, Message, Prompt, Tool, llm_span
from eventbus._formats.providers import unless_zero
from eventbus._support.optional import require
from eventbus.adapters import (
    Refusals,
    chat_messages,
    field_at,
    openai_usage,
    prefixed_model,
    provider_of,
    read_or,
    settings_of,
)

_models = require("smolagents.models", "smolagents", "eventbus.integrations.smolagents")
_PROVIDERS = {"AzureOpenAIModel": "azure.ai.openai", "OpenAIModel": "openai", "AmazonBedrockModel": "aws.bedrock"}
_ARGUMENTS = ("messages", "stop_sequences", "response_format", "tools_to_call_from")

refusals = Refusals()


def generating(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    block = _span(model, args, kwargs)
    with refusals.carried(block, catches=False):
        yield lambda reply: block.set_result(read_or(None, "a smolagents model's reply", _completion, reply))


def streamed(deltas: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Generator[Any, None, None]:
    block, seen = _span(model, args, kwargs), []
    with refusals.carried(block, catches=False):
        block.expect_request(own_chunks=True)
        try:
            for delta in deltas:
                seen.append(delta)
                if text := field_at(delta, "content"):
                    block.add_chunk(str(text))
                yield delta
        finally:
            if close := getattr(deltas, "close", None):
                close()
            whole = read_or(None, "a smolagents model's stream", _models.agglomerate_stream_deltas, seen)
            block.set_result(whole and read_or(None, "a smolagents model's reply", _completion, whole))


def retrying(original: Callable[..., Any]) -> Callable[..., Any]:
    """smolagents retries any error with "429" in its text, which a refusal's amounts may have."""

    def observed(retryer: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def attempt(*args: Any, **kwargs: Any) -> Any:
            with refusals.carried(catches=False):
                return function(*args, **kwargs)

        attempt.__name__ = getattr(function, "__name__", "attempt")  # smolagents logs this name
        with refusals.carried(catches=True):
            return original(retryer, attempt, *args, **kwargs)

    return observed


def _span(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LlmSpanBlock:
    request = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    llm = read_or(LlmModel(type(model).__name__), "a smolagents model's name", _model_of, model)
    return llm_span(llm, read_or(Prompt([]), "a smolagents prompt", _prompt, model, request)).as_request()


def _model_of(model: Any) -> LlmModel:
    name = str(field_at(model, "model_id") or type(model).__name__)
    if isinstance(model, _models.LiteLLMModel):
        return prefixed_model(name, model.api_base)
    by_class = next(filter(None, (_PROVIDERS.get(kind.__name__) for kind in type(model).__mro__)), None)
    return LlmModel(name, provider_of(field_at(model, "client", "base_url")) or by_class)


def _prompt(model: Any, request: dict[str, Any]) -> Prompt:
    tools = [
        Tool(tool.name, tool.description, {"type": "object", "properties": tool.inputs})
        for tool in request.get("tools_to_call_from") or ()
    ]
    settings = settings_of(request | (field_at(model, "kwargs") or {}))
    return Prompt(chat_messages(map(_as_sent, request["messages"])), tools, settings)


def _as_sent(message: object) -> dict[str, Any]:
    """A message's fields, with the role that smolagents sends for it."""
    role = field_at(message, "role")
    role = _models.tool_role_conversions.get(role, role)
    fields = {name: field_at(message, name) for name in ("content", "tool_calls")}
    return fields | {"role": getattr(role, "value", role)}


def _completion(reply: Any) -> LlmCompletion:
    """smolagents keeps only two counts. The request beneath the span gives the rest of the bill."""
    [said] = chat_messages([_as_sent(reply)])
    message = Message(said.content, "assistant", said.tool_requests)
    return LlmCompletion(message, unless_zero(openai_usage(reply.token_usage)))
