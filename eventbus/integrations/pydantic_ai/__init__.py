"""Records pydantic-ai's agents, tools and model requests.

Runs and tools are seen at the hooks of the capability that combines an agent's others. One more capability would show
in the run's context, and have the library rebuild the agent's toolsets for each run.
"""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import eventbus as bus
from eventbus._support.optional import require
from eventbus._support.patches import Function
from eventbus.adapters import Adapter, Patches, ToolAnswer, around, contained, denial_in, field_at
from eventbus.integrations._beneath import counted_already, hear_requests_beneath, left_to_the_wire
from eventbus.integrations._frameworks import runs_tools
from eventbus.integrations.pydantic_ai import _models
from eventbus.integrations.pydantic_ai._models import request_of

__all__ = ["instrument", "uninstrument"]

_library = require("pydantic_ai", "pydantic-ai-slim", __name__)
# Calls the library's own hook, around which one of ours stands.
_Proceed = Callable[[], Awaitable[Any]]
_TOLD_TO_THE_MODEL = {"ToolRetryError": "ModelRetry", "ToolFailedError": "ToolFailed"}
_RETURN_FIELDS = ("return_value", "content", "metadata")
_GO_BETWEENS = {"FallbackModel", "WrapperEmbeddingModel", "WrapperImageGenerationModel", "WrapperModel"}


async def _wrap_run(proceed: _Proceed, ctx: Any, **others: Any) -> Any:
    async with bus.agent_span(field_at(ctx, "agent", "name") or "agent", ctx.prompt) as block:
        runs_tools(block.span)
        result = await proceed()
        with contained("a pydantic-ai run's result"):
            _finish(block, result.output)
        return result


async def _wrap_tool_execute(proceed: _Proceed, ctx: Any, *, call: Any, tool_def: Any, **others: Any) -> Any:
    request = request_of(call)
    if ctx.tool_call_approved:
        _confirm(request, True)
    try:
        return await _execute(proceed, bus.tool_span(bus.Tool(tool_def.name, tool_def.description), request))
    except Exception as error:
        if denial := denial_in(error):
            raise _library.exceptions.ToolFailed(str(denial)) from None
        # A recorded error keeps only the name of its class, and these two are messages to the model.
        if told := _TOLD_TO_THE_MODEL.get(getattr(error, "type_name", "")):
            raise getattr(_library.exceptions, told)(str(getattr(error, "message", error))) from None
        raise


async def _execute(proceed: _Proceed, block: bus.ToolSpanBlock) -> Any:
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(block)
        except ToolAnswer as answer:
            given = answer.give()
            return (
                _library.ToolReturn(**given)
                if isinstance(given, dict) and given.keys() == set(_RETURN_FIELDS)
                else given
            )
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
        with contained("pydantic-ai's retries"):
            for part in node.request.parts:
                _tell_of(part, ctx.messages)
    return await proceed()


def _finish(block: bus.RunSpanBlock, output: object) -> None:
    if not isinstance(output, _library.DeferredToolRequests):
        return block.set_result(output)
    for call in output.approvals:
        with bus.tool_confirmation_span(call.tool_name, request_of(call)) as question:
            question.set_outcome("interrupted")
    block.set_result([request_of(call) for call in (*output.approvals, *output.calls)])
    block.set_outcome("interrupted")
    block.set_status("waiting_for_approval" if output.approvals else "waiting_for_tool_results")


def _confirm(request: bus.ToolRequest, answer: bool | str) -> None:
    with bus.tool_confirmation_span(request.name, request) as question:
        question.set_result(answer)


def _tell_of(part: Any, history: list[Any]) -> None:
    """What the model is about to be told of calls that did not run, and of answers to try again."""
    retry = getattr(part, "retry", None)
    is_denied, is_unknown = getattr(part, "outcome", None) == "denied", field_at(retry, "cause") == "unknown_tool"
    if is_denied or is_unknown:
        calls = (call for turn in reversed(history) for call in getattr(turn, "tool_calls", ()))
        request = request_of(next(call for call in calls if call.tool_call_id == part.tool_call_id))
        if is_denied:
            _confirm(request, str(part.content))
        else:
            bus.record_event(bus.ToolNotFoundEvent(tool_request=request))
    if retry:
        bus.record_event(bus.RetryEvent(attempt=retry.attempt or 1))


def _wrap_hook(observe: Function, hook: Function) -> Function:
    async def observed(capability: Any, ctx: Any, **details: Any) -> Any:
        if capability is ctx.root_capability and _adapter.is_heard:
            return await observe(lambda: hook(capability, ctx, **details), ctx, **details)
        return await hook(capability, ctx, **details)

    return observed


def _last_refusal(*args: Any, **kwargs: Any) -> Iterator[None]:
    """A `FallbackModel` that falls back on any error tries each model after a refusal, and raises them as a group."""
    try:
        yield
    except ExceptionGroup as group:
        if isinstance(last := group.exceptions[-1], bus.RunStopped):
            raise last from None
        raise


def _wrap_fallback_stream(request_stream: Function) -> Function:
    @asynccontextmanager
    async def observed(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            with contextmanager(_last_refusal)():
                response = await stack.enter_async_context(request_stream(*args, **kwargs))
            yield response

    return observed


def _is_a_go_between(cls: type) -> bool:
    """Such a model passes requests on to other models, which are observed themselves."""
    return any(each.__name__ in _GO_BETWEENS and each.__module__.startswith("pydantic_ai.") for each in cls.__mro__)


def _install(patches: Patches) -> None:
    from pydantic_ai.capabilities import CombinedCapability
    from pydantic_ai.embeddings import EmbeddingModel
    from pydantic_ai.models import Model
    from pydantic_ai.models.fallback import FallbackModel

    def wrap_models(base: type, **hooks: Function) -> None:
        wrappers = {name: around(hook, lambda: _adapter.is_heard) for name, hook in hooks.items()}
        patches.wrap_subclasses(base, wrappers, unless=_is_a_go_between)

    hear_requests_beneath(patches)
    bus.RunInterrupted.register(_library.exceptions.ApprovalRequired)
    bus.RunInterrupted.register(_library.exceptions.CallDeferred)
    for observe in (_wrap_run, _wrap_tool_execute, _before_node_run):
        patches.wrap(CombinedCapability, observe.__name__.removeprefix("_"), functools.partial(_wrap_hook, observe))
    wrap_models(
        Model,
        request=_models.requesting,
        request_stream=_models.streaming,
        batch_encode=_models.encoding,
        batch_create=counted_already,
        batch_decode=_models.decoding,
        compact_messages=left_to_the_wire,
    )
    wrap_models(EmbeddingModel, embed=_models.embedding)
    with suppress(ModuleNotFoundError):  # older releases have no image models
        from pydantic_ai.images import ImageGenerationModel

        wrap_models(ImageGenerationModel, generate=left_to_the_wire)
    patches.wrap(FallbackModel, "request", around(_last_refusal, lambda: _adapter.is_heard))
    patches.wrap(FallbackModel, "request_stream", _wrap_fallback_stream)


_adapter = Adapter("pydantic-ai-slim", _install, floor="2.66")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
