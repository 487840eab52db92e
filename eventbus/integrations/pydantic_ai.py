"""Records pydantic-ai's agents and tools, and its models' calls: whole, streamed, embeddings and batches."""

import functools
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, nullcontext, suppress
from typing import Any

import eventbus as bus
from eventbus import adapters
from eventbus._formats.values import text_or_none, usage_or_none
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.patches import Function, require, through
from eventbus.integrations._frameworks import (
    counted_already,
    ending,
    hear_requests_beneath,
    is_counted_already,
    is_in_tool_runner,
    left_to_the_wire,
    request_span,
    runs_tools,
)

__all__ = ["instrument", "uninstrument"]

_library = require("pydantic_ai", "pydantic-ai-slim", __name__)
# Calls the library's own hook, around which one of ours stands.
_Proceed = Callable[[], Awaitable[Any]]
_TOLD_TO_THE_MODEL = {"ToolRetryError": "ModelRetry", "ToolFailedError": "ToolFailed"}
_RETURN_FIELDS = ("return_value", "content", "metadata")
_GO_BETWEENS = {"FallbackModel", "WrapperEmbeddingModel", "WrapperImageGenerationModel", "WrapperModel"}
_PARTS = ("cache_read_tokens", "cache_write_tokens", "output_reasoning_tokens")
# pydantic-ai's other counts have genai-prices' names, as our details do.
_NOT_DETAILS = {"input_tokens", "output_tokens", "unmeasured_requests", "cost", *_PARTS}
_OPENAI_FEES = {
    "code_execution": "code_executions",
    "file_search": "storage_searches",
    "image_generation": "image_generations",
}
_TIER_SETTINGS = {
    "anthropic_speed": "speed",
    **{f"{api}_service_tier": "service_tier" for api in ("openai", "groq", "google_interactions")},
}


# Model calls are seen at each model's own methods. A capability's hook would miss a fallback's tries and the direct
# API, and would count a reply that came from a cache.


@adapters.contained("a pydantic-ai request")
def _span(
    is_streamed: bool, model: Any, messages: Any, model_settings: Any, model_request_parameters: Any, *_: Any, **__: Any
) -> bus.LlmSpanBlock | None:
    """Takes a request's own arguments. None for one that only asks after a background job, or was counted already."""
    if (messages and _is_in_background(messages[-1])) or is_counted_already():
        return None
    block = request_span(_model(model), _prompt, model, messages, model_settings, model_request_parameters, is_streamed)
    tools = [*model_request_parameters.function_tools, *model_request_parameters.output_tools]
    if is_in_tool_runner() and any(tool.kind == "external" for tool in tools):  # the application runs those itself
        block.expect_tool_spans({tool.name for tool in tools if tool.kind != "external"})
    return block


def _requesting(*args: Any, **kwargs: Any) -> Iterator[Any]:
    block = _span(False, *args, **kwargs)
    with adapters.deferrable(block) if block else nullcontext():
        yield block and (
            lambda response: block.set_result(adapters.read_or(None, "a pydantic-ai reply", _completion, response))
        )


def _streaming(*args: Any, **kwargs: Any) -> Iterator[Any]:
    block = _span(True, *args, **kwargs)
    yield block and _Stream(block).around


class _Stream:
    """The span is never current, as the stream's consumer runs inside it."""

    def __init__(self, block: bus.LlmSpanBlock) -> None:
        self._block = block
        self._response: Any = None
        #: What stopped the reply. If the consumer raises, the stream counts as left early.
        self._error: BaseException | None = GeneratorExit()

    @asynccontextmanager
    async def around(self, opening: Any) -> AsyncIterator[Any]:
        (await self._block.astart()).expect_request()
        async with AsyncExitStack() as stack:
            stack.callback(self._end)
            try:
                self._response = response = await stack.enter_async_context(opening)
            except BaseException as error:
                self._error = error
                raise
            self._block.expect_no_request()
            with adapters.contained("a pydantic-ai stream"):
                response._get_event_iterator = functools.partial(self._watch, response._get_event_iterator)
            yield response

    async def _watch(self, events: Function) -> AsyncIterator[Any]:
        block = self._block
        try:
            block.expect_request()  # a model may send its request only now
            async with aclosing(events()) as stream:
                async for event in stream:
                    block.expect_no_request()
                    if text := _text_in(event):
                        block.add_chunk(text)
                    yield event
            self._error = None
        except BaseException as error:
            self._error = error
            raise

    def _end(self) -> None:
        response, self._response = self._response, None
        error = GeneratorExit() if self._error and response and response.cancelled else self._error
        if response:
            with adapters.contained("a pydantic-ai reply"):
                reply = _completion(response.get())
                self._block.set_result(adapters.cut_short(reply) if error else reply)
        self._block.end(error)


def _embedding(model: Any, inputs: Any, **options: Any) -> Iterator[Any]:
    @adapters.contained("a pydantic-ai embedding")
    def take(result: Any) -> None:
        block.set_result(result.embeddings, token_usage=_usage(result.usage), model_id=result.model_name)

    llm = adapters.read_or(bus.LlmModel(type(model).__name__), "an embedding model", _model, model)
    with adapters.deferrable(bus.model_span("embeddings", llm, inputs).as_request()) as block:
        yield take


# A request in a provider's batch is a call that ends as "queued" when it is encoded, while its own run can still
# refuse it. Its usage follows as late spend when its result is decoded.

_lock = new_lock()
#: The spans of the requests whose results have yet to be read. Equal requests share a key.
_queued: Bounded[list[bus.Span]] = Bounded()
after_fork(_queued.clear)


def _key(model: Any, request: Any) -> Hashable:
    """A request gets its id only after it is encoded, so it is known by its last message, whose parts have times."""
    last = next(message for message in reversed(request.messages) if message.kind == "request")
    return model.system, model.model_name, hashlib.sha256(repr(last.parts).encode(errors="replace")).digest()


def _encoding(model: Any, request: Any) -> Iterator[Any]:
    given = model, request.messages, request.model_settings, request.model_request_parameters, False
    with adapters.deferrable(request_span(_model(model), _prompt, *given)) as block:
        yield None
        block.set_result(bus.LlmCompletion("", finish_reason="queued"))
    with adapters.contained("a pydantic-ai batch"):
        key = _key(model, request)
        with _lock:
            _queued.add(key, [*_queued.get(key, ()), block.span])


def _decoding(model: Any, result: Any, request: Any) -> Iterator[Any]:
    @adapters.contained("the result of a pydantic-ai batch")
    def report(response: Any) -> None:
        key = _key(model, request)
        with _lock:
            spans = _queued.pop(key, None)
            if not spans:  # it was read before, or another process queued it
                return
            if spans[:-1]:
                _queued.add(key, spans[:-1])
        late = bus.model_span("chat", _model(model), already_spent=True, replaces=spans[-1].span_id, parent=spans[-1])
        reply = _completion(response)
        if usage := reply.token_usage:
            usage += bus.TokenUsage(details=_uncounted(response, usage))
        late.set_result(token_usage=usage, model_id=reply.model_id, service_tier="batch")
        late.start().end()

    yield report


def _model(model: Any) -> bus.LlmModel:
    return adapters.prefixed_model(f"{model.system}/{model.model_name}", model.base_url)


def _request_of(call: Any) -> bus.ToolRequest:
    return adapters.tool_request(call.tool_name, call.args, call.tool_call_id)


def _prompt(model: Any, history: list[Any], settings: Any, parameters: Any, is_streamed: bool) -> bus.Prompt:
    instructions = "\n\n".join(part.content for part in parameters.instruction_parts or ())
    instructions = instructions or (history and getattr(history[-1], "instructions", None)) or ""
    messages = [bus.Message(instructions, "system")] if instructions else []
    for turn in history:
        messages += [_reply_of(turn)] if turn.kind == "response" else _messages_of(turn)
    definitions = [*parameters.function_tools, *parameters.output_tools]
    tools = [bus.Tool(tool.name, tool.description, tool.parameters_json_schema) for tool in definitions]
    tools += [bus.Tool(tool.kind) for tool in parameters.native_tools]
    given = {**(model.settings or {}), **(settings or {}), "stream": is_streamed or None}
    given |= {name: given[key] for key, name in _TIER_SETTINGS.items() if key in given}
    if parameters.output_object and not parameters.output_tools:  # an output tool has the same schema
        given["response_format"] = parameters.output_object.json_schema
    return bus.Prompt(messages, tools, adapters.settings_of(given))


def _messages_of(request: Any) -> Iterator[bus.Message]:
    for part in request.parts:
        content = getattr(part, "content", None)
        if hasattr(part, "model_response_str"):
            yield bus.Message(part.model_response_str(), "tool", tool_result=bus.ToolResult(content, part.tool_call_id))
        elif hasattr(part, "model_response"):
            yield bus.Message(part.model_response())
        elif isinstance(content, str):
            yield bus.Message(content, "system" if part.part_kind == "system-prompt" else "user")
        elif part.part_kind == "user-prompt":
            yield bus.Message([_content_part(item) for item in content or ()])


def _content_part(item: Any) -> dict[str, Any]:
    text = item if isinstance(item, str) else text_or_none(getattr(item, "content", None))
    return {"type": getattr(item, "kind", "unknown")} if text is None else {"type": "text", "text": text}


def _reply_of(response: Any) -> bus.Message:
    return bus.Message(response.text or "", "assistant", [_request_of(call) for call in response.tool_calls])


def _usage(usage: Any) -> bus.TokenUsage | None:
    """pydantic-ai says 0 for what it was not told."""
    if getattr(usage, "unmeasured_requests", 0) or not (usage.input_tokens or usage.output_tokens):
        return None
    details = {
        name: count
        for name, count in vars(usage).items()
        if name not in _NOT_DETAILS and type(count) in (int, float) and "text_" not in name
    }
    parts = [getattr(usage, name, 0) or None for name in _PARTS]
    return usage_or_none(usage.input_tokens, usage.output_tokens, *parts, details=details)


def _is_in_background(response: Any) -> bool:
    return getattr(response, "state", None) == "suspended" and bool((response.provider_details or {}).get("background"))


def _uncounted(response: Any, usage: bus.TokenUsage) -> dict[str, int]:
    """What a batch's result is billed for beyond the library's counts. The last two have no rate, so totals show it."""
    calls = [part.tool_name for part in response.parts if part.part_kind == "builtin-tool-call"]
    is_openai = response.provider_name in ("openai", "azure")
    counts = {detail: calls.count(tool) for tool, detail in _OPENAI_FEES.items() if is_openai}
    region = (response.provider_details or {}).get("inference_geo")
    counts["regional_requests"] = int(region not in (None, "", "global", "not_available"))
    counts["advisor_requests"] = response.usage.details.get("advisor_iterations", 0)  # the advisor's model is lost
    return {name: count for name, count in counts.items() if count and name not in usage.details}


def _completion(response: Any) -> bus.LlmCompletion:
    details, is_pending = response.provider_details or {}, _is_in_background(response)
    usage = None if is_pending else _usage(response.usage)
    hosted = [_request_of(part) for part in response.parts if part.part_kind == "builtin-tool-call"]
    return bus.LlmCompletion(
        _reply_of(response),
        usage,
        "in_progress" if is_pending else text_or_none(details.get("finish_reason")) or response.finish_reason,
        text_or_none(response.model_name),
        text_or_none(response.provider_response_id),
        service_tier=text_or_none(details.get("service_tier")),
        reasoning=response.thinking or None,
        hosted_tool_calls=hosted or None,
    )


def _text_in(event: Any) -> str | None:
    """The text that an event of a stream adds to the reply."""
    if event.event_kind == "part_start" and event.part.part_kind == "text":
        return text_or_none(event.part.content)
    if event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
        return text_or_none(event.delta.content_delta)
    return None


# Runs and tools are seen at the hooks of the capability that combines an agent's others. One more capability would
# show in the run's context, and have the library rebuild the agent's toolsets for each run.


async def _wrap_run(proceed: _Proceed, ctx: Any, **others: Any) -> Any:
    async with bus.agent_span(adapters.field_at(ctx, "agent", "name") or "agent", ctx.prompt) as block:
        runs_tools(block.span)
        result = await proceed()
        with adapters.contained("a pydantic-ai run's result"):
            _finish(block, result.output)
        return result


async def _wrap_tool_execute(proceed: _Proceed, ctx: Any, *, call: Any, tool_def: Any, **others: Any) -> Any:
    request = _request_of(call)
    if ctx.tool_call_approved:
        _confirm(request, True)
    try:
        return await _execute(proceed, bus.tool_span(bus.Tool(tool_def.name, tool_def.description), request))
    except Exception as error:
        if denial := adapters.denial_in(error):
            raise _library.exceptions.ToolFailed(str(denial)) from None
        # A recorded error keeps only the name of its class, and these two are messages to the model.
        if told := _TOLD_TO_THE_MODEL.get(getattr(error, "type_name", "")):
            raise getattr(_library.exceptions, told)(str(getattr(error, "message", error))) from None
        raise


async def _execute(proceed: _Proceed, block: bus.ToolSpanBlock) -> Any:
    try:
        await block.__aenter__()
    except adapters.ToolAnswer as answer:
        given = answer.give()
        has_fields = isinstance(given, dict) and given.keys() == set(_RETURN_FIELDS)
        return _library.ToolReturn(**given) if has_fields else given
    with ending(block):
        try:
            result = await proceed()
        except _library.exceptions.SkipToolExecution as skipped:  # a hook's way to answer in the tool's place
            block.set_result(skipped.result)
            block.end()
            raise
        block.set_result(_recorded(result) if isinstance(result, _library.ToolReturn) else result)
        return result


def _recorded(result: Any) -> object:
    """A `ToolReturn`'s other fields are kept if it has any, or a replay could not give them back."""
    has_more = result.content is not None or result.metadata is not None
    return {name: getattr(result, name) for name in _RETURN_FIELDS} if has_more else result.return_value


async def _before_node_run(proceed: _Proceed, ctx: Any, *, node: Any) -> Any:
    if _library.Agent.is_model_request_node(node):
        with adapters.contained("pydantic-ai's retries"):
            for part in node.request.parts:
                _tell_of(part, ctx.messages)
    return await proceed()


def _finish(block: bus.RunSpanBlock, output: object) -> None:
    if not isinstance(output, _library.DeferredToolRequests):
        return block.set_result(output)
    for call in output.approvals:
        with bus.tool_confirmation_span(call.tool_name, _request_of(call)) as question:
            question.set_outcome("interrupted")
    block.set_result([_request_of(call) for call in (*output.approvals, *output.calls)])
    block.set_outcome("interrupted")
    block.set_status("waiting_for_approval" if output.approvals else "waiting_for_tool_results")


def _confirm(request: bus.ToolRequest, answer: bool | str) -> None:
    with bus.tool_confirmation_span(request.name, request) as question:
        question.set_result(answer)


def _tell_of(part: Any, history: list[Any]) -> None:
    """What the model is about to be told of calls that did not run, and of answers to try again."""
    retry = getattr(part, "retry", None)
    is_denied, is_unknown = (
        getattr(part, "outcome", None) == "denied",
        adapters.field_at(retry, "cause") == "unknown_tool",
    )
    if is_denied or is_unknown:
        calls = (call for turn in reversed(history) for call in getattr(turn, "tool_calls", ()))
        request = _request_of(next(call for call in calls if call.tool_call_id == part.tool_call_id))
        if is_denied:
            _confirm(request, str(part.content))
        else:
            bus.record_event(bus.ToolNotFoundEvent(tool_request=request))
    if retry:
        bus.record_event(bus.RetryEvent(attempt=retry.attempt or 1))


async def _wrap_hook(observe: Function, hook: Function, /, capability: Any, ctx: Any, **details: Any) -> Any:
    if capability is ctx.root_capability and _adapter.is_heard:
        return await observe(lambda: hook(capability, ctx, **details), ctx, **details)
    return await hook(capability, ctx, **details)


def _last_refusal(*args: Any, **kwargs: Any) -> Iterator[None]:
    """A `FallbackModel` that falls back on any error tries each model after a refusal, and raises them as a group."""
    try:
        yield
    except ExceptionGroup as group:
        if isinstance(last := group.exceptions[-1], bus.RunStopped):
            raise last from None
        raise


@asynccontextmanager
async def _wrap_fallback_stream(request_stream: Function, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        with contextmanager(_last_refusal)():
            response = await stack.enter_async_context(request_stream(*args, **kwargs))
        yield response


def _is_a_go_between(cls: type) -> bool:
    """Such a model passes requests on to other models, which are observed themselves."""
    return any(each.__name__ in _GO_BETWEENS and each.__module__.startswith("pydantic_ai.") for each in cls.__mro__)


def _install(patches: adapters.Patches) -> None:
    from pydantic_ai.capabilities import CombinedCapability
    from pydantic_ai.embeddings import EmbeddingModel
    from pydantic_ai.models import Model
    from pydantic_ai.models.fallback import FallbackModel

    def wrap_models(base: type, **hooks: Function) -> None:
        wrappers = {name: adapters.around(hook, lambda: _adapter.is_heard) for name, hook in hooks.items()}
        patches._wrap_subclasses(base, wrappers, unless=_is_a_go_between)

    hear_requests_beneath(patches)
    bus.RunInterrupted.register(_library.exceptions.ApprovalRequired)
    bus.RunInterrupted.register(_library.exceptions.CallDeferred)
    for observe in (_wrap_run, _wrap_tool_execute, _before_node_run):
        patches.wrap(CombinedCapability, observe.__name__.removeprefix("_"), through(_wrap_hook, observe))
    wrap_models(
        Model,
        request=_requesting,
        request_stream=_streaming,
        batch_encode=_encoding,
        batch_create=counted_already,
        batch_decode=_decoding,
        compact_messages=left_to_the_wire,
    )
    wrap_models(EmbeddingModel, embed=_embedding)
    with suppress(ModuleNotFoundError):  # older releases have no image models
        from pydantic_ai.images import ImageGenerationModel

        wrap_models(ImageGenerationModel, generate=left_to_the_wire)
    _adapter._hook(FallbackModel, "request", _last_refusal)
    patches.wrap(FallbackModel, "request_stream", through(_wrap_fallback_stream))


_adapter = adapters.Adapter("pydantic-ai-slim", _install, floor="2.66")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
