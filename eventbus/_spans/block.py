"""The life of a span: what it inherits, its start, and exactly one end, heard by the blocks that heard the start."""

import copy
import sys
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypedDict, TypeVar

from eventbus._core import signals, sources
from eventbus._core.delivery import record_event, record_quietly, run_in
from eventbus._core.errors import Outcome, RunInterrupted, RunStopped, Waits, await_all, collecting, unreported
from eventbus._core.event import Event, trusted_event
from eventbus._core.registration import check_guards
from eventbus._core.scope import Scope, scope_var
from eventbus._core.span import Frame, Lifetime, Span, as_metadata, frame_var, live_frame, remote_parent
from eventbus._records.annotations import wrong_type
from eventbus._records.bundled import trusted
from eventbus._records.record import EMPTY, FrozenDict
from eventbus.events import EndSpanEvent, ExceptionRaisedEvent, StartSpanEvent


class SpanOptions(TypedDict, total=False):
    """What every span block takes."""

    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    #: The parent, if it is not the current span.
    parent: Span | None
    #: A W3C header value to continue. A malformed one is ignored, as the standard says.
    traceparent: str | None


def check_options(options: SpanOptions) -> SpanOptions:
    """Return checked copies, so that later changes by the caller do not reach the span."""
    if unknown := options.keys() - SpanOptions.__optional_keys__:
        raise TypeError(f"a span takes tags, metadata, parent and traceparent, but not {min(unknown)!r}")
    checked = options.copy()
    if (tags := options.get("tags")) is not None:
        checked["tags"] = copied = (tags,) if isinstance(tags, str) else tuple(tags)
        for tag in copied:
            if not isinstance(tag, str):
                raise wrong_type("strings for tags", tag)
    if (metadata := options.get("metadata")) is not None:
        checked["metadata"] = as_metadata(metadata)
    if not isinstance(options.get("parent"), Span | None):
        raise wrong_type("a Span for parent, such as block.span", options["parent"])
    return checked


def make_span(name: str, parent: Span | None, options: SpanOptions, scope: Scope) -> Span:
    values: dict[str, Any]
    if parent is None:
        values = {"trace_id": sources.new_trace_id(), "metadata": EMPTY}
        for bridge in scope.defining("outer_traceparent"):
            try:
                values.update(remote_parent(bridge.listener.outer_traceparent()))
            except Exception as error:
                signals.report_failure(bridge.listener, StartSpanEvent(name=name), error)
    else:
        values = parent.__dict__.copy()
        values["parent_span_id"] = parent.span_id
        values["has_remote_parent"], values["_keys"], values["_conversation"] = False, None, None
    values["name"] = name
    values["span_id"] = sources.new_span_id()
    values["_scope"] = scope
    span = trusted(Span, values)
    if options:
        if tags := options.get("tags"):
            values["tags"] = tuple(dict.fromkeys((*span.tags, *tags)))
        if metadata := options.get("metadata"):
            values["metadata"] = FrozenDict({**span.metadata, **metadata})
        values.update(remote_parent(options.get("traceparent")))
    return span


def scope_under(parent: Span, here: Scope) -> Scope:
    """The blocks that hear a span with an explicit parent: the parent's and the current ones, so all guards hold."""
    theirs: Scope | None = parent.__dict__.get("_scope")
    if theirs is None or theirs is here:
        return here
    ours = here.live_blocks()
    if not ours:
        return theirs
    inherited, known = theirs.live_blocks(), {block.origin for block in ours}
    # A tripped guard outlives the parent's block, but does not stop work that has a block of its own.
    missing = [block for block in inherited if block.is_open and block.origin not in known]
    if not missing:
        return here
    in_order = {block.origin: block for block in (*inherited, *ours)}
    return Scope(tuple(block for block in in_order.values() if block in missing or block in ours))


# The public reason of each guard's first refusal, by the guard's id.
Stops = dict[int | None, str]
# This attribute of a span holds the stops of each run around it. The span's children inherit it.
_RUNS = "_stops_of_runs"


def watch_stops(span: Span) -> Stops:
    stops: Stops = {}
    span.__dict__[_RUNS] = (*span.__dict__.get(_RUNS, ()), stops)
    return stops


class Actor:
    """Whom a guard can stop for good: an agent's run, or with no agent span a conversation."""

    stop: RunStopped | None = None
    #: For a conversation: whether it has had a second call.
    is_continued = False
    #: For a conversation: the digest of its first prompt.
    opening: int | None = None


def lasting_stop(span: Span, scope: Scope) -> RunStopped | None:
    """The refusal that holds this span's agent or conversation, for as long as the guard that gave it listens."""
    actor: Actor | None = span._agent or span._conversation
    if actor and (stop := actor.stop) and any(id(each.listener) == stop._guard_id for each in scope.subscribers()):
        return copy.copy(stop)
    return None


def note_stop(span: Span, stop: RunStopped, scope: Scope, *, was_refused: bool) -> None:
    if was_refused and stop._stays and (actor := span._agent or span._conversation):
        actor.stop = copy.copy(stop)  # without its traceback, which holds content
        for block in scope.blocks if actor.opening is not None else ():
            if table := block.conversations or block.origin.conversations:
                table.stopped.add(actor.opening, actor)
    if stop._ends_the_run and not getattr(stop, "temporary", False):  # a temporary refusal may lift
        for stops in span.__dict__.get(_RUNS, ()):
            stops.setdefault(stop._guard_id, stop._stopped_by)


def own_stop(stops: Stops, scope: Scope) -> str | None:
    """Why one of the run's own guards stopped it. A guard that was registered inside the run does not count."""
    return next((stops[id(each.listener)] for each in scope.subscribers() if id(each.listener) in stops), None)


_OUTCOMES = ("ok", "error", "cancelled", "interrupted")
# Cancellations are known by name, which covers asyncio, concurrent.futures and trio without importing them.
_CANCELLATIONS = frozenset({("asyncio", "CancelledError"), ("concurrent", "CancelledError"), ("trio", "Cancelled")})
# The stack frames lent to listeners when a span ends at the recursion limit.
_HEADROOM = 200


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, BaseExceptionGroup):
        outcomes = {outcome_of(member) for member in error.exceptions}
        return "error" if "error" in outcomes else "interrupted" if "interrupted" in outcomes else "cancelled"
    if isinstance(error, RunInterrupted):
        return "interrupted"
    if isinstance(error, RunStopped | KeyboardInterrupt | GeneratorExit) or any(
        (cls.__module__.partition(".")[0], cls.__name__) in _CANCELLATIONS for cls in type(error).__mro__
    ):
        return "cancelled"
    return "cancelled" if isinstance(error, SystemExit) and not error.code else "error"


class SpanBlock:
    """What `span()` and its like return. Use it in `with`, or call `start()` and `end()` from any thread."""

    def __init__(self, name: str, options: SpanOptions) -> None:
        self._name = name
        self._options = options and check_options(options)
        self._span: Span | None = None
        self._result: Any = None
        self._outcome: Outcome | None = None
        # Holds the start time while the span is open. Popping it lets exactly one thread end the span.
        self._started_at: list[int] = []
        self._lifetime = Lifetime()
        # The guards' pending answers to the start, or None if the producer cannot await them.
        self._waits: Waits | None = None

    @property
    def span(self) -> Span:
        """The span's record, once it has started."""
        if self._span is None:
            raise RuntimeError("this span has not started; use it in a `with` block, or call start()")
        return self._span

    def set_result(self, value: Any) -> None:
        """Set what the end event carries."""
        self._result = value

    # @traced sets results through this name, which subclasses leave unchecked, as any return value must pass.
    _keep_result = set_result

    def set_outcome(self, outcome: Outcome) -> None:
        """Set the outcome for when no exception ends the span: "interrupted" for a pause, say."""
        if outcome not in _OUTCOMES:
            raise ValueError(f"the outcome must be one of {', '.join(_OUTCOMES)}, not {outcome!r}")
        self._outcome = outcome

    def start(self) -> Self:
        """Record the start event, without making the span current. A guard's refusal ends it and is raised."""
        self._start(live_frame().span)
        return self

    async def astart(self) -> Self:
        """Like `start`, but a guard that must wait, for a store or an approval, does not block the event loop."""
        self._waits = []
        self._start(live_frame().span)
        if self._waits:
            await self._await_guards()
        return self

    async def _await_guards(self) -> None:
        waits, self._waits = self._waits, None
        try:
            await await_all(waits or [])
        except BaseException as error:  # the work never began, even if this is a cancellation
            self._end(error, refused=True)
            raise

    def make_current(self) -> None:
        """Make a started span the current one in this context, until it ends. `with` does this itself."""
        frame_var.set(Frame(self.span, self._lifetime, live_frame()))

    def record(self, event_class: type[Event], /, **fields: Any) -> None:
        """Record an event in this span, for the blocks that heard it start, from any thread."""
        run_in(self._scope, record_event, event_class(span=self.span, **fields))

    def check_guards(self) -> None:
        """`eventbus.check_guards()`, for the blocks that heard this span start, from any thread."""
        self.span  # noqa: B018  (raises if the span never started)
        run_in(self._scope, lambda _: check_guards(), None)

    def end(self, exception: BaseException | None = None) -> None:
        """Record the end event, with the outcome that `exception` implies. Later calls do nothing."""
        self.span  # noqa: B018  (raises if the span never started)
        if not isinstance(exception, BaseException | None):
            raise TypeError(f"end() takes an exception, not {type(exception).__name__}; use set_result() for a result")
        self._end(exception)

    def __enter__(self) -> Self:
        outer = live_frame()
        self._start(outer.span)
        frame_var.set(Frame(self._span, self._lifetime, outer))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)

    async def __aenter__(self) -> Self:
        await self.astart()
        self.make_current()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)

    def _start(self, parent: Span | None) -> None:
        if self._span is not None:
            raise RuntimeError("this span has already started; make a new one for each use")
        scope = here = scope_var.get()
        if self._options and (given := self._options.get("parent")):
            parent, scope = given, scope_under(given, scope)
        self._scope = scope
        self._span = span = make_span(self._name, parent, self._options, scope)
        event, waits = self._start_event(span), self._waits
        self._started_at.append(sources.monotonic_ns())
        try:
            if not event._refusable:
                run_in(scope, record_quietly, event)
            elif scope is here and waits is None:
                record_event(event)
            else:
                run_in(scope, record_event if waits is None else collecting(waits, record_event), event)
        except BaseException as error:
            self._end(error, refused=isinstance(error, RunStopped))
            raise

    def _end(self, error: BaseException | None, refused: bool = False) -> None:
        try:
            started_at = self._started_at.pop()
        except IndexError:
            return
        self._lifetime.is_open = False
        # A runaway recursion leaves no room for the listeners, and its spans must still end.
        is_at_the_limit = type(error) is RecursionError
        if is_at_the_limit:
            sys.setrecursionlimit(sys.getrecursionlimit() + _HEADROOM)
        try:
            self._record_end(error, started_at, refused)
        finally:
            if is_at_the_limit:
                sys.setrecursionlimit(sys.getrecursionlimit() - _HEADROOM)

    def _record_end(self, error: BaseException | None, started_at: int, refused: bool) -> None:
        duration_ns = sources.monotonic_ns() - started_at
        fields: dict[str, Any] = {"span": self._span, "owns_span": True, "duration_ns": duration_ns}
        if error is None:
            if self._outcome:
                fields["outcome"] = self._outcome
            return run_in(self._scope, record_event, self._end_event(fields))
        fields.update(outcome=outcome_of(error), exception=error, refused=refused)
        if stop := _stop_in(error):
            fields["stopped_by"] = stop._stopped_by
            note_stop(self.span, stop, self._scope, was_refused=refused)
        try:
            # If nobody here hears exceptions, an outer span reports the error, perhaps in another thread.
            if fields["outcome"] == "error" and self._scope.find_route(ExceptionRaisedEvent):
                for part in unreported(error, started_at):
                    if outcome_of(part) == "error":
                        run_in(self._scope, record_quietly, ExceptionRaisedEvent(span=self._span, exception=part))
        finally:
            run_in(self._scope, record_quietly, self._end_event(fields))

    def _start_event(self, span: Span) -> StartSpanEvent:
        return trusted_event(StartSpanEvent, {"name": self._name, "span": span, "owns_span": True})

    def _end_event(self, fields: dict[str, Any]) -> EndSpanEvent:
        return trusted_event(EndSpanEvent, fields | {"name": self._name})


def _stop_in(error: BaseException) -> RunStopped | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_stop_in, error.exceptions)), None)
    return error if isinstance(error, RunStopped) else None


_Block = TypeVar("_Block", bound=SpanBlock)
_current: ContextVar["AwaitedStarts | None"] = ContextVar("eventbus.awaited_starts", default=None)


class AwaitedStarts:
    """Guards do not block at the `deferrable` spans that start in this `with` block. `wait()` awaits their answers.

    The spans' work must not begin until `wait()` has returned.
    """

    _is_open = False

    def __init__(self) -> None:
        self._blocks: list[SpanBlock] = []

    def __enter__(self) -> Self:
        self._outer, self._is_open = _current.get(), True
        _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open = False  # tasks that were started inside keep this object, and must not use it
        _current.set(self._outer)

    @property
    def _is_pending(self) -> bool:
        """Whether a guard has anything for `wait()` to await."""
        return any(block._waits for block in self._blocks)

    async def wait(self) -> None:
        """Raises what a guard raises, and ends that span as refused."""
        while self._blocks:
            await self._blocks.pop(0)._await_guards()


def deferrable(block: _Block) -> _Block:
    """Mark a block that is about to start. Outside an `AwaitedStarts`, this does nothing."""
    if (starts := _current.get()) and starts._is_open:
        block._waits = []
        starts._blocks.append(block)
    return block
