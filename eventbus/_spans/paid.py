"""What the span blocks of paid calls share: being a request, and expecting one."""

import functools
from typing import Any, Self

from eventbus._core import sources
from eventbus._core.delivery import run_in
from eventbus._core.errors import RunStopped
from eventbus._core.registration import ask_guards
from eventbus._core.scope import scope_var
from eventbus._core.span import Frame, Span, frame_var, live_frame, seat_var
from eventbus._core.waiting import Waits, collecting
from eventbus._masking.exceptions import is_rejection, is_timeout
from eventbus._spans.block import SpanBlock, outcome_of
from eventbus._spans.joining import Seat, seat_here
from eventbus._spans.lineage import SpanOptions
from eventbus.events import LlmCompletion, LlmModel


class PaidBlock(SpanBlock):
    _is_request = _may_join = False
    _first_of_batch: "PaidBlock | None" = None
    _seat: Seat | None = None
    #: For a request: the seat of the model span around it, and the one that it has joined.
    _around: Seat | None = None
    _host: Seat | None = None
    _replaces: str | None = None
    #: How much text this layer has had as chunks.
    _streamed = 0

    def __init__(self, operation: str, model: LlmModel, options: SpanOptions) -> None:
        super().__init__(model.model_id, options)
        self._operation = operation
        self._model = model

    def as_request(self, *, join: bool = True, batched_with: Self | None = None) -> Self:
        """For an adapter, before the start: this is an observed request, which a model span may already stand for.

        The first request inside a model span joins it: it records no start or end, and gives that span its usage.
        With `join=False` it has a span of its own, and still counts once. `batched_with` is the first of several
        requests that one call starts before it sends any.
        """
        self._is_request, self._may_join, self._first_of_batch = True, join, batched_with
        return self

    def expect_request(self, *, own_chunks: bool = False) -> None:
        """Let a request made in this context join this started span. `with` and `make_current` do this themselves.

        With `own_chunks`, only this block records chunks.
        """
        self.span  # noqa: B018  (raises if the span never started)
        if (seat := self._seat) and not seat.has_ended:
            seat.is_muted = seat.is_muted or own_chunks
            if not seat.is_expecting:
                seat.is_expecting, seat.outside = True, live_frame().span
            seat_var.set(seat)

    def expect_no_request(self) -> None:
        """From now on, a request made here is somebody else's: that of a stream's consumer, say."""
        if self._seat:
            self._seat.is_expecting = False

    @property
    def saw_request(self) -> bool:
        """Whether an observed request was made for this open span. Its layer then knows best how the call went."""
        seat = self._seat
        return seat is not None and (not seat.is_vacant or seat.has_inner_usage or seat.failure is not None)

    def make_current(self) -> None:
        """Make a started span the current one in this context, until it ends. `with` does this itself."""
        self.expect_request()
        super().make_current()

    def __enter__(self) -> Self:
        outer = live_frame()
        self._start(outer.span)
        if seat := self._seat:
            seat.is_expecting, seat.outside = True, outer.span
            seat_var.set(seat)
        frame_var.set(Frame(self._span, self._lifetime, outer))
        return self

    def _start(self, parent: Span | None, waits: Waits | None = None) -> None:
        first, self._first_of_batch = self._first_of_batch, None
        beside = first._seat if first else None
        enclosing = beside.around if beside else seat_here()
        if self._is_request and self._span is None:
            self._around = first._around if first else seat_here(self._operation)
        host = self._around and self._around.take(self._hint() if self._around.batch else None)
        if self._around:
            self._around.request_began(id(self))
            if parent is self._around.outside:  # that span is not current, and is this one's parent all the same
                parent = self._around.span
        if host and self._may_join and host.has_blocks_of(scope_var.get()):
            self._join(host, waits)
        else:
            self._replaces = host.span.span_id if host else self._replaces
            try:
                super()._start(parent, waits)
            except RunStopped:
                for sibling in (beside.batch or [beside]) if beside else ():  # none of them will be sent
                    sibling.was_refused = True
                raise
        self._seat = seat = Seat(self._operation, self.span, self._scope, enclosing, self._host)
        if first and beside:
            beside.batch = seat.batch = beside.batch or [beside]
            beside.hint, seat.hint = first._hint(), self._hint()
            seat.batch.append(seat)

    def _join(self, host: Seat, waits: Waits | None) -> None:
        self._host, self._span, self._scope = host, host.span, host.scope
        host.is_joined, host.was_refused, host.failure = True, False, None
        self._started_at.append(sources.monotonic_ns())
        try:
            self.check_guards()  # that span may have started long ago, as in a batch
            if self._scope.defining("_readmit"):
                readmit = functools.partial(ask_guards, "_readmit")
                run_in(
                    self._scope, readmit if waits is None else collecting(waits, readmit), self._start_event(self.span)
                )
        except BaseException as error:
            self._end(error, refused=isinstance(error, RunStopped))
            raise

    def _record_end(self, error: BaseException | None, started_at: int, refused: bool) -> None:
        reply, seat = self._own_reply(), self._seat
        if seat:
            reply = seat.settle(reply, is_cut_short=error is not None)
            if seat.provider and seat.provider != self._model.provider:
                self._model = LlmModel(self._model.model_id, seat.provider)
            # The wire knows best how the call went, though a layer above may have hidden that.
            if error is None and not (self._outcome or seat.batch or (seat.has_inner_usage and seat.is_vacant)):
                error = seat.failure
            is_stopped = isinstance(error, RunStopped | GeneratorExit)
            refused = refused or (seat.was_refused and is_stopped and not seat.has_inner_usage)
            self._take_output(seat.output)
            seat.failure = seat.output = None
        self._reply = reply
        if self._around:
            self._around.request_ended(id(self), has_usage=reply.token_usage is not None)
        if self._host:
            self._report_to(self._host, error, refused)
        else:
            super()._record_end(error, started_at, refused)

    def _report_to(self, host: Seat, error: BaseException | None, refused: bool) -> None:
        reply = self._reply._with(model_id=self._reply.model_id or self._model.model_id)
        if host.has_ended:
            if host.is_owed and reply.token_usage:
                run_in(host.scope, self._report_late, reply)
            return
        host.provider, host.failure, host.was_refused = self._model.provider, error, refused
        was_rejected = refused or (error is not None and not self._streamed and _made_no_call(error))
        if was_rejected and reply.token_usage is None:
            host.vacate()
        else:
            host.reply, host.output = reply, self._output()
        host.is_joined = False

    def _hint(self) -> str | None:
        return None

    def _output(self) -> Any:
        return None

    def _take_output(self, output: object) -> None:
        """Use the output of the request that joined, if this block was given none."""

    def _own_reply(self) -> LlmCompletion:
        raise NotImplementedError

    def _report_late(self, reply: LlmCompletion) -> None:
        """Record the usage of a request that has outlived the span which it joined."""
        raise NotImplementedError


def _made_no_call(error: BaseException) -> bool:
    """A provider goes on with a request that its client has stopped waiting for, and bills it."""
    return outcome_of(error) == "error" and (not is_timeout(error) or is_rejection(error))
