"""Records pydantic-ai's agents, tools and model requests.

Runs and tools are seen at the capability that combines an agent's others. One more capability would show in the
run's context, and have the library rebuild the agent's toolsets for each run.

Requests are seen at each model's own methods. A capability's hook would miss a fallback's tries and the direct API,
and would count a reply that came from a cache.
"""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from eventbus import LlmSpanBlock, Prompt, RunStopped, Undo, llm_span, model_span
from eventbus._support.optional import require
from eventbus.adapters import Adapter, Patches, around, contained, cut_short, read_or
from eventbus.integrations._beneath import counted_already, hear_requests_beneath, is_counted_already, left_to_the_wire
from eventbus.integrations.pydantic_ai import _batches, _payloads, _runs

if not TYPE_CHECKING:
    require("pydantic_ai", "pydantic-ai-slim", __name__)

__all__ = ["instrument", "uninstrument"]

_Function = Callable[..., Any]
# These models pass requests on to other models, which are observed themselves.
_GO_BETWEENS = {"FallbackModel", "WrapperEmbeddingModel", "WrapperImageGenerationModel", "WrapperModel"}


def _request_block(
    is_streamed: bool,
    model: Any,
    messages: list[Any],
    model_settings: Any,
    model_request_parameters: Any,
    *others: Any,
    **options: Any,
) -> LlmSpanBlock | None:
    with contained("a pydantic-ai request"):
        is_a_fetch = messages and _payloads.is_in_background(messages[-1])  # asking after a job is no new request
        if not (is_a_fetch or is_counted_already()):
            given = model, messages, model_settings, model_request_parameters, is_streamed
            prompt = read_or(Prompt([]), "a request's prompt", _payloads.prompt_of, *given)
            llm = _payloads.model_of(model)
            return llm_span(llm, prompt).as_request()
    return None


def _wrap_request(request: _Function) -> _Function:
    async def observed(*args: Any, **kwargs: Any) -> Any:
        if not (block := _adapter.is_heard and _request_block(False, *args, **kwargs)):
            return await request(*args, **kwargs)
        async with block:
            response = await request(*args, **kwargs)
            with contained("a pydantic-ai reply"):
                block.set_result(_payloads.completion_of(response))
            return response

    return observed


def _wrap_request_stream(request_stream: _Function) -> _Function:
    def observed(*args: Any, **kwargs: Any) -> Any:
        opening = request_stream(*args, **kwargs)
        block = _adapter.is_heard and _request_block(True, *args, **kwargs)
        return _Stream(block).around(opening) if block else opening

    return observed


class _Stream:
    """The span is never current, as the stream's consumer runs inside it."""

    def __init__(self, block: LlmSpanBlock) -> None:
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
            with contained("a pydantic-ai stream"):
                response._get_event_iterator = functools.partial(self._watch, response._get_event_iterator)
            yield response

    async def _watch(self, events: _Function) -> AsyncIterator[Any]:
        block = self._block
        try:
            block.expect_request()  # a model may send its request only now
            async with aclosing(events()) as stream:
                async for event in stream:
                    block.expect_no_request()
                    if text := _payloads.text_in(event):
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
            with contained("a pydantic-ai reply"):
                reply = _payloads.completion_of(response.get())
                self._block.set_result(cut_short(reply) if error else reply)
        self._block.end(error)


def _wrap_embed(embed: _Function) -> _Function:
    async def observed(model: Any, inputs: Any, **options: Any) -> Any:
        if not (called := _adapter.is_heard and read_or(None, "an embedding model", _payloads.model_of, model)):
            return await embed(model, inputs, **options)
        async with model_span("embeddings", called, inputs).as_request() as block:
            result = await embed(model, inputs, **options)
            with contained("a pydantic-ai embedding"):
                usage = _payloads.usage_of(result.usage)
                block.set_result(result.embeddings, token_usage=usage, model_id=result.model_name)
            return result

    return observed


@contextmanager
def _last_refusal() -> Iterator[None]:
    """A `FallbackModel` that falls back on any error tries each model after a refusal, and raises them as a group."""
    try:
        yield
    except ExceptionGroup as group:
        if isinstance(last := group.exceptions[-1], RunStopped):
            raise last from None
        raise


def _wrap_fallback(request: _Function) -> _Function:
    async def observed(*args: Any, **kwargs: Any) -> Any:
        with _last_refusal():
            return await request(*args, **kwargs)

    return observed


def _wrap_fallback_stream(request_stream: _Function) -> _Function:
    @asynccontextmanager
    async def observed(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            with _last_refusal():
                response = await stack.enter_async_context(request_stream(*args, **kwargs))
            yield response

    return observed


def _wrap_subclasses(patches: Patches, base: type, wrappers: dict[str, Callable[[_Function], _Function]]) -> None:
    """Wrap present and future subclasses, since each provider's model is imported only when it is first named."""

    def wrap(cls: Any) -> None:
        if _GO_BETWEENS.isdisjoint(each.__name__ for each in cls.__mro__ if each.__module__.startswith("pydantic_ai.")):
            for name, wrapper in wrappers.items():
                if getattr(cls, name, None) is not getattr(base, name, None):
                    patches.wrap(cls, name, wrapper)
            for subclass in cls.__subclasses__():
                wrap(subclass)

    def wrap_init_subclass(init_subclass: _Function) -> _Function:
        def observed(cls: type, **options: Any) -> None:
            init_subclass(cls, **options)
            with contained("a pydantic-ai model"):
                wrap(cls)

        return observed

    if "__init_subclass__" not in vars(base):  # the inherited one serves other classes too, so it must stay as it is
        base.__init_subclass__ = classmethod(lambda cls, **options: super(base, cls).__init_subclass__(**options))  # type: ignore[assignment,arg-type]
    patches.wrap(base, "__init_subclass__", wrap_init_subclass)
    wrap(base)


def _wrap_hook(observe: _Function, hook: _Function) -> _Function:
    async def observed(capability: Any, ctx: Any, **details: Any) -> Any:
        if capability is ctx.root_capability and _adapter.is_heard:
            return await observe(lambda: hook(capability, ctx, **details), ctx, **details)
        return await hook(capability, ctx, **details)

    return observed


def _when_heard(hook: Callable[..., Iterator[Any]]) -> Callable[[_Function], _Function]:
    return around(hook, lambda: _adapter.is_heard)


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)
    from pydantic_ai.capabilities import CombinedCapability
    from pydantic_ai.embeddings import EmbeddingModel
    from pydantic_ai.models import Model
    from pydantic_ai.models.fallback import FallbackModel

    for observe in (_runs.wrap_run, _runs.wrap_tool_execute, _runs.before_node_run):
        patches.wrap(CombinedCapability, observe.__name__, functools.partial(_wrap_hook, observe))
    wrappers = {
        "request": _wrap_request,
        "request_stream": _wrap_request_stream,
        "batch_encode": _when_heard(_batches.encoding),
        "batch_create": _when_heard(counted_already),
        "batch_decode": _when_heard(_batches.decoding),
        "compact_messages": _when_heard(left_to_the_wire),
    }
    _wrap_subclasses(patches, Model, wrappers)
    with suppress(ModuleNotFoundError):  # older releases have no image models
        from pydantic_ai.images import ImageGenerationModel

        _wrap_subclasses(patches, ImageGenerationModel, {"generate": _when_heard(left_to_the_wire)})
    patches.wrap(FallbackModel, "request", _wrap_fallback)
    patches.wrap(FallbackModel, "request_stream", _wrap_fallback_stream)
    _wrap_subclasses(patches, EmbeddingModel, {"embed": _wrap_embed})


_adapter = Adapter("pydantic-ai-slim", _install, floor="2.66")


def instrument() -> Undo:
    """Observe every agent and model, also those that exist already."""
    return _adapter.instrument()


def uninstrument() -> None:
    """Undo every `instrument()` call. What has started is reported to its end."""
    _adapter.uninstrument()
