"""What the span blocks of paid calls share: a block may be a request that joins a span, and may expect one itself."""

import functools
from typing import Any, Self

from eventbus._core import sources
from eventbus._core.delivery import run_in
from eventbus._core.errors import RunStopped
from eventbus._core.registration import ask_guards
from eventbus._core.scope import scope_var
from eventbus._core.span import Frame, Span, frame_var, live_frame
from eventbus._core.waiting import collecting
from eventbus._records.masking.exceptions import was_abandoned
from eventbus._spans.block import SpanBlock, outcome_of
from eventbus._spans.joining import Move, Report, Seat, State, seat_here
from eventbus._spans.lineage import SpanOptions
from eventbus.events import LlmCompletion, LlmModel


class PaidBlock(SpanBlock):
    _is_request = _may_join = False
    _first_of_batch: "PaidBlock | None" = None
    _seat: Seat | None = None
    #: A request knows the seat of the model span around it, and the seat that it has joined, which is its host.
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
        if self._seat:
            self._seat.expect(live_frame().span, own_chunks=own_chunks)

    def expect_no_request(self) -> None:
        """Stop requests from joining this span, such as those that a stream's consumer makes."""
        if self._seat:
            self._seat.stop_expecting()

    @property
    def saw_request(self) -> bool:
        """Whether an observed request was made for this open span. Its layer then knows best how the call went."""
        return self._seat is not None and self._seat.saw_request

    def make_current(self) -> None:
        """Make a started span the current one in this context, until it ends. `with` does this itself."""
        self.expect_request()
        super().make_current()

    def __enter__(self) -> Self:
        outer = live_frame()
        self._start(outer.span)
        if self._seat:
            self._seat.expect(outer.span)
        frame_var.set(Frame(self._span, self._lifetime, outer))
        return self

    def _start(self, parent: Span | None) -> None:
        first, self._first_of_batch = self._first_of_batch, None
        beside = first._seat if first else None
        enclosing = beside.around if beside else seat_here()
        if self._is_request and self._span is None:
            self._around = first._around if first else seat_here(self._operation)
        taken = None
        if around := self._around:
            taken = around.take(self._hint() if around.batch else None, scope_var.get() if self._may_join else None)
            around.request_began(id(self))
            if parent is around.outside:  # a model span is its request's parent even when it is not current
                parent = around.span
        if taken and taken[1] is Move.JOIN:
            self._join(taken[0], taken[2])
        else:
            self._replaces = taken[0].span.span_id if taken else self._replaces
            try:
                super()._start(parent)
            except RunStopped:
                if beside:
                    beside.refuse_batch()
                raise
        self._seat = Seat(self._operation, self.span, self._scope, enclosing, self._host)
        self._seat.is_adapters = self._is_request
        if first and beside:
            self._seat.add_to_batch_of(beside, first._hint(), self._hint())

    def _join(self, host: Seat, before: State) -> None:
        self._host, self._span, self._scope = host, host.span, host.scope
        self._started_at.append(sources.monotonic_ns())
        try:
            if before is State.ABANDONED:
                run_in(self._scope, lambda _: self._report_abandoned(), None)
            self.check_guards()  # the host's span may have started long ago, as in a batch
            if self._scope.defining("_readmit"):
                readmit = functools.partial(ask_guards, "_readmit")
                ask = readmit if self._waits is None else collecting(self._waits, readmit)
                run_in(self._scope, ask, self._start_event(self.span))
        except BaseException as error:
            self._end(error, refused=isinstance(error, RunStopped))
            raise

    def _record_end(self, error: BaseException | None, started_at: int, refused: bool) -> None:
        report = Report(self._own_reply(), self._model.provider, self._output(), error, refused)
        if self._seat:
            report = self._seat.close(report, has_outcome=self._outcome is not None)
        if report.provider != self._model.provider:
            self._model = LlmModel(self._model.model_id, report.provider)
        self._report = report._replace(error=None)  # an error's traceback may lead back to this block
        if self._around:
            self._around.request_ended(id(self), has_usage=report.reply.token_usage is not None)
        if self._host:
            self._report_to(self._host, report)
        else:
            super()._record_end(report.error, started_at, report.was_refused)

    def _report_to(self, host: Seat, report: Report) -> None:
        reply, error = report.reply._with(model_id=report.reply.model_id or self._model.model_id), report.error
        if reply.token_usage is not None:
            move = Move.ANSWER
        elif report.was_refused:
            move = Move.REJECT
        elif error is None or self._streamed or outcome_of(error) != "error":
            move = Move.ANSWER
        else:
            move = Move.ABANDON if was_abandoned(error) else Move.REJECT
        if host.hear(report._replace(reply=reply), move) and reply.token_usage:
            run_in(host.scope, self._report_late, reply)

    def _hint(self) -> str | None:
        return None

    def _output(self) -> Any:
        return None

    def _own_reply(self) -> LlmCompletion:
        raise NotImplementedError

    def _report_late(self, reply: LlmCompletion) -> None:
        """Record the usage of a request that has outlived the span which it joined."""
        raise NotImplementedError

    def _report_abandoned(self) -> None:
        """Record the gap that an earlier attempt of this request has left."""
        raise NotImplementedError
