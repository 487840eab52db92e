"""The span of a LangChain model's run, from its start to its result, and that of an embedding call.

The HTTP request inside such a span gives its bill. LangChain's own counts stand only if no request was heard.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from typing import Any

from langchain_core.outputs import LLMResult

import eventbus as bus
from eventbus._formats.values import text_or_none
from eventbus._support.patches import libraries_on
from eventbus.adapters import Patches, cut_short, deferrable, read_or
from eventbus.integrations._beneath import hear_requests_beneath
from eventbus.integrations.langchain import _payloads
from eventbus.integrations.langchain._runs import LangChainRun

_NO_PROVIDERS = ("core", "classic", "community")  # as in langchain_core
# The model run that started last in this context.
_latest: ContextVar["ModelCall | None"] = ContextVar("eventbus.langchain_model", default=None)


class ModelCall:
    """What the callbacks of one model run must remember. `generate` starts several at once, which share a `batch`."""

    def __init__(self, run: LangChainRun, batch: list["ModelCall"], batch_size: int, is_chat: bool) -> None:
        self.run = run
        self.batch = batch
        self.batch_size = batch_size
        self.listeners = set(map(id, bus.get_event_listeners()))
        #: True until the first token. Only the model's own code runs till then, so any request is this call's.
        self.expects_request = True
        self._is_chat = is_chat
        self._reply = bus.LlmCompletion("")
        self._chunks: list[str] = []
        self._chunk_source: str | None = None
        batch.append(self)
        # A handler that is passed by hand gets the whole bill too, though nothing was instrumented.
        self._taps = Patches()
        if "langchain-core" not in libraries_on():
            hear_requests_beneath(self._taps)
        run.block.expect_request(own_chunks=True)
        self._token: Token[ModelCall | None] | None = _latest.set(self)

    def _expect_no_request(self) -> None:
        self.expects_request = False
        self.run.block.expect_no_request()

    def add_token(self, token: object, *, source: str) -> None:
        if self.expects_request:
            self._expect_no_request()  # the stream's reader runs next, and may make requests of its own
        if text := _payloads.text_of(token):
            # Some models report the same text both as tokens and as events.
            self._chunk_source = self._chunk_source or source
            if self._chunk_source == source:
                self._chunks.append(text)
                self.run.block.add_chunk(text)

    def take_result(self, result: LLMResult | None) -> None:
        if result is not None and result.generations and result.generations[0]:
            given = result, self.run.block.saw_request
            self._reply = read_or(self._reply, "a LangChain model's result", _payloads.completion_of, *given)

    def finish(self, error: BaseException | None) -> None:
        """Set the span's result, just before it ends."""
        self._expect_no_request()
        self._taps.undo()
        reply = self._reply
        if error is not None and reply.finish_reason is None:
            reply = cut_short(reply)
        if not reply.message.content and not reply.message.tool_requests:
            reply = reply._with(message="".join(self._chunks))
        self.run.block.set_result(reply)
        # `_latest` keeps this object alive, so it lets go of the reply, and of the token that holds the call before.
        self._reply, self._chunks, self._token = bus.LlmCompletion(""), [], None

    def fail_batch(self) -> None:
        """Tell the rest of the batch that this run is about to end with an error."""
        others = [call for call in self.batch if call is not self]
        for call in others:
            call._expect_no_request()
        # A sync chat model never ends the other runs. An async one does, and it reports from another context.
        if others and self._is_chat and self._is_in_starting_context():
            _cancel(others)

    def _is_in_starting_context(self) -> bool:
        try:
            if self._token:
                _latest.reset(self._token)  # only the context that made a token can reset it
        except (ValueError, RuntimeError):
            return False
        return True


def is_detached_from_model() -> bool:
    """Whether a model's own code has called `detach`, so that it has no span, and none of the model's listeners."""
    call = _latest.get()
    if call is None or not call.expects_request or not call.listeners or bus.get_current_span():
        return False
    return call.listeners.isdisjoint(map(id, bus.get_event_listeners()))


def start_model_call(start: Callable[..., LangChainRun | None], batch_size: int, *, is_chat: bool) -> None:
    """`start` starts the run's span, and takes the options of `as_request`.

    A run that starts before the last one has answered is either the next of its batch, or a model that it wraps.
    """
    latest = _latest.get()
    unanswered = latest if latest and latest.expects_request else None
    is_next_in_batch = unanswered is not None and batch_size == unanswered.batch_size > len(unanswered.batch)
    batch = unanswered.batch if unanswered and is_next_in_batch else []
    try:
        # A wrapped model has a run of its own in LangChain, so it gets a span of its own.
        run = start(join=not unanswered, batched_with=batch[0].run.block if batch else None)
    except BaseException:
        _cancel(batch)
        raise
    if run:
        run.model_call = ModelCall(run, batch, batch_size, is_chat)


def _cancel(calls: list[ModelCall]) -> None:
    for call in calls:
        call.run.end(GeneratorExit())


def embedding(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Runs around an `Embeddings` method, as those have no callbacks. An object that names no model makes no call."""
    llm = read_or(None, "a LangChain embedding model", _embedding_model, model)
    texts = args[0] if args else kwargs.get("texts", kwargs.get("text"))
    if llm is None or (isinstance(texts, list) and not texts):
        yield None
        return
    with deferrable(bus.model_span("embeddings", llm, texts).as_request()) as block:
        yield block.set_result


def _embedding_model(model: Any) -> bus.LlmModel | None:
    names = (getattr(model, name, None) for name in ("model", "model_name", "model_id"))
    if (model_id := next(filter(text_or_none, names), None)) is None:
        return None
    package = type(model).__module__.partition(".")[0]
    named = package.removeprefix("langchain_") if package.startswith("langchain_") else None
    if getattr(model, "azure_endpoint", None):
        named = "azure"
    return bus.LlmModel(model_id, _payloads.provider_for(model, None if named in _NO_PROVIDERS else named))
