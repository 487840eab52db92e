"""A model's run: its chunks, its result, and its wait for the SDK request behind it."""

from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import NamedTuple

import attrs
from langchain_core.outputs import LLMResult

from eventbus import LlmCompletion, LlmModel, LlmSpanBlock, Message, get_current_span, get_event_listeners
from eventbus._formats.providers import with_cost_in_doubt
from eventbus._wire.late import report_shares
from eventbus.adapters import contained, cut_short, read_or
from eventbus.integrations.langchain import _payloads
from eventbus.integrations.langchain._replies import Reply
from eventbus.integrations.langchain._runs import LangChainRun

# The model run that started last in this context.
_latest: ContextVar["ModelCall | None"] = ContextVar("eventbus.langchain_model", default=None)


class Request(NamedTuple):
    model: LlmModel
    #: The prompt and the parameters, as LangChain has them.
    sent: object


class ModelCall:
    """`batch` holds the calls that one `generate` starts together, this one included."""

    def __init__(
        self, run: LangChainRun, batch: list["ModelCall"], batch_size: int, request: Request, is_chat: bool
    ) -> None:
        self.run = run
        self.batch = batch
        self.batch_size = batch_size
        self._request = request
        self._reply: Reply | None = None
        self._has_streamed = False
        self.listeners = set(map(id, get_event_listeners()))
        self.is_waiting = True
        self._is_chat = is_chat
        self._chunks: list[str] = []
        self._chunk_source: str | None = None
        batch.append(self)
        run.block.expect_request(own_chunks=True)
        self._token: Token[ModelCall | None] | None = _latest.set(self)

    def stop_waiting(self) -> None:
        self.is_waiting = False
        self.run.block.expect_no_request()

    def add_token(self, token: object, *, source: str) -> None:
        self._has_streamed = True
        if self.is_waiting:
            self.stop_waiting()  # the stream's consumer may now run, and make requests of its own
        if text := _payloads.text_of(token):
            # Some models report the same text both as tokens and as events.
            self._chunk_source = self._chunk_source or source
            if self._chunk_source == source:
                self._chunks.append(text)
                self.run.block.add_chunk(text)

    def take_result(self, result: LLMResult | None) -> None:
        if result is not None and result.generations and result.generations[0]:
            self._reply = read_or(None, "a LangChain model's result", Reply, result, self._request.sent)

    def silent_failure(self) -> Exception | None:
        """LangChain takes a stream that stops mid-reply for a whole one. A layer nearer the wire knows for itself."""
        is_cut = self._has_streamed and self._reply and self._reply.lacks_its_end and not self.run.block.saw_request
        return ConnectionError("the stream ended before the reply did") if is_cut else None

    def finish(self, error: BaseException | None) -> None:
        """Set the span's result, just before it ends."""
        self.stop_waiting()
        given = LlmCompletion("")
        if self._reply:
            given = read_or(given, "a LangChain model's result", self._reply.completion)
            self._report_shares(self._reply, given)
            if self._reply.may_have_lost_its_cost:
                given = with_cost_in_doubt(given, self._request.model)
        if error is not None and given.finish_reason is None:
            given = cut_short(given)
        if not given.message.content and not given.message.tool_requests:
            given = attrs.evolve(given, message=Message("".join(self._chunks), "assistant"))  # type: ignore[misc]
        self.run.block.set_result(given)
        # The context keeps this object, and must not keep the reply, or through the token every earlier call.
        self._request = self._request._replace(sent=None)
        self._reply, self._chunks, self._token = None, [], None

    @contained("another model's share of a LangChain reply")
    def _report_shares(self, reply: Reply, whole: LlmCompletion) -> None:
        if (shares := reply.shares()) and not self.run.block.saw_request:
            report_shares(shares, self.run.block.span, self._request.model, whole)

    def fail_batch(self) -> None:
        """Call this before the failed run ends."""
        others = [call for call in self.batch if call is not self]
        for call in others:
            call.stop_waiting()
        # A sync chat model never ends the other runs. An async one, which reports from another context, does.
        if others and self._is_chat and self._is_in_starting_context():
            _abandon(others)

    def _is_in_starting_context(self) -> bool:
        try:
            if self._token:
                _latest.reset(self._token)
        except (ValueError, RuntimeError):
            return False
        return True


def is_detached_from_model() -> bool:
    """Whether this is a model's own code, with no span and with none of the listeners that heard it start."""
    call = _latest.get()
    if call is None or not call.is_waiting or not call.listeners or get_current_span():
        return False
    return call.listeners.isdisjoint(map(id, get_event_listeners()))


def start_model_call(
    start: Callable[[Callable[[LlmSpanBlock], LlmSpanBlock]], LangChainRun | None],
    batch_size: int,
    request: Request,
    *,
    is_chat: bool,
) -> None:
    """`start` takes what makes its block a request."""
    latest = _latest.get()
    waiting = latest if latest and latest.is_waiting else None
    batch = waiting.batch if waiting and batch_size == waiting.batch_size > len(waiting.batch) else []
    # A model that hands its work to another keeps a span of its own, as it has a run of its own.
    may_join, first = not waiting, batch[0].run.block if batch else None
    try:
        run = start(lambda block: block.as_request(join=may_join, batched_with=first))
    except BaseException:
        _abandon(batch)
        raise
    if run:
        run.model_call = ModelCall(run, batch, batch_size, request, is_chat)


def _abandon(calls: list[ModelCall]) -> None:
    for call in calls:
        call.run.end(GeneratorExit())
