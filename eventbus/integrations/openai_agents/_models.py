"""The calls of an Agents SDK model."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from eventbus import LlmCompletion, LlmModel, LlmSpanBlock, Prompt, Tool, adapters
from eventbus._formats.responses import LAST_EVENTS
from eventbus._formats.routes import unless_zero
from eventbus._formats.values import text_or_none
from eventbus._support.log import private_field
from eventbus._support.patches import Function
from eventbus.integrations._frameworks import ending, request_span

_ARGUMENTS = ("system_instructions", "input", "model_settings", "tools", "output_schema", "handoffs")
_NO_ID = "__fake_id__"


def responding(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with adapters.deferrable(_span(model, args, kwargs)) as block, adapters.refusals_unwrapped():
        yield lambda response: _set_reply(block, model, response)


async def streamed(stream: Function, model: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    events, block = stream(model, *args, **kwargs), _span(model, args, kwargs)
    (await block.astart()).expect_request(own_chunks=True)
    with ending(block), adapters.refusals_unwrapped():
        try:
            async for event in events:
                _read(block, model, event)
                yield event
        finally:
            if aclose := getattr(events, "aclose", None):
                await aclose()


def deciding_on_retry(*, error: Exception, **details: Any) -> Iterator[None]:
    """Keeps a refusal from the retry policy. The model's wrapper has already unwrapped it."""
    if adapters.refusal_in(error) is error:
        raise error
    yield None


def _read(block: LlmSpanBlock, model: object, event: Any) -> None:
    kind = adapters.field_at(event, "type")
    if kind == "response.output_text.delta":
        block.expect_no_request()
        block.add_chunk(str(event.delta))
    elif kind in LAST_EVENTS or kind in ("error", "response.error"):
        # The runner raises on any of these events but `response.completed`, and then closes the stream.
        if reply := adapters.field_at(event, "response"):
            _set_reply(block, model, reply)
        if kind != "response.completed":
            block.set_outcome("error")
        block.end()


def _set_reply(block: LlmSpanBlock, model: object, response: object) -> None:
    is_read = block._is_answered and _is_openais(model)  # another model may have changed the reply
    block.set_result("" if is_read else adapters.read_or(None, "an Agents SDK model's reply", _completion, response))


def _is_openais(model: object) -> bool:
    return type(model).__module__.startswith("agents.models.openai")


def _completion(response: object) -> LlmCompletion:
    reply = adapters.responses_completion(response)
    response_id = text_or_none(adapters.field_at(response, "response_id")) or reply.response_id
    usage = unless_zero(reply.token_usage)
    return reply._with(token_usage=usage, response_id=None if response_id == _NO_ID else response_id)


def _span(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LlmSpanBlock:
    request = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    llm = adapters.read_or(LlmModel(type(model).__name__), "an Agents SDK model's name", _model_of, model)
    return request_span(llm, _prompt, request)


def _model_of(model: Any) -> LlmModel:
    name = text_or_none(adapters.field_at(model, "model")) or type(model).__name__
    if any(kind.__name__ in ("LitellmModel", "AnyLLMModel") for kind in type(model).__mro__):
        return adapters.prefixed_model(name, adapters.field_at(model, "base_url"))
    loss = "its starts name no provider"
    client = private_field(model, "_client", loss) if _is_openais(model) else adapters.field_at(model, "_client")
    if client is None:
        return LlmModel(name)
    by_class = "azure.ai.openai" if "Azure" in type(client).__name__ else "openai"
    return LlmModel(name, adapters.provider_of(adapters.field_at(client, "base_url")) or by_class)


def _prompt(request: dict[str, Any]) -> Prompt:
    tools = [tool_of(tool) for tool in request.get("tools") or ()]
    tools += [Tool(each.tool_name, each.tool_description, each.input_json_schema) for each in request["handoffs"] or ()]
    messages = adapters.responses_messages(request["system_instructions"], request["input"])
    output = request.get("output_schema")
    schema = output.json_schema() if output and not output.is_plain_text() else None
    return Prompt(messages, tools, adapters.settings_of(vars(request["model_settings"]) | {"response_format": schema}))


def tool_of(tool: Any) -> Tool:
    return Tool(
        tool.name, text_or_none(adapters.field_at(tool, "description")), adapters.field_at(tool, "params_json_schema")
    )
