"""Events, in any order and from any number of files, as one tree of spans for each trace."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter

import attrs

import eventbus as bus
from eventbus._spend.calls import CallReader, CallState
from eventbus._text import CHUNKS
from eventbus.recording._outcomes import NEVER_ENDED, STOPPED, UNKNOWN, RunFacts, stop_of

_BEGAN, _ENDED, _TIME = map(attrgetter, ("began", "ended", "timestamp"))


@attrs.define(eq=False, repr=False)
class Node:
    """A span, one event that has a row of its own, or consecutive chunks outside any span."""

    span: bus.Span | None
    is_span: bool = False
    start: bus.Event | None = None
    end: bus.EndSpanEvent | None = None
    events: list[bus.Event] = attrs.Factory(list)
    children: list["Node"] = attrs.Factory(list)
    began: int = 0
    ended: int = 0
    #: Another span reports this model call's usage.
    is_covered: bool = False

    @property
    def subject(self) -> bus.Event | None:
        """The event that says what this is."""
        return self.end or self.start

    @property
    def state(self) -> str:
        if self.end:
            return "refused" if self.end.refused else self.end.outcome
        if self.is_span:
            return NEVER_ENDED if self.start else UNKNOWN
        return "error" if isinstance(self.start, bus.ExceptionRaisedEvent) else "ok"

    @property
    def exception(self) -> bus.RecordedError | None:
        exception = getattr(self.subject, "exception", None)
        return exception if isinstance(exception, bus.RecordedError) else None


class Run:
    """One trace, or with no `trace_id` the events that were outside any span. `facts` says how it went."""

    def __init__(self, trace_id: str | None, roots: list[Node], feedback: Iterable[bus.FeedbackEvent] = ()) -> None:
        self.trace_id = trace_id
        self.roots = roots
        self.nodes = [node for node, _ in walk(roots)]
        feedback = sorted(feedback, key=_TIME)
        self.facts = facts = RunFacts(trace_id)
        for event in sorted([*self.events, *feedback], key=in_order_heard):
            facts.add(event)
        self.began = feedback[0].timestamp if facts.began is None else facts.began
        self.state, self.stopped_by = facts.state, facts.stopped_by
        self.duration_ns, self.tags = facts.duration_ns, tuple(facts.named("tag"))
        for node in reversed(self.nodes):
            _settle(node)
        roots.sort(key=_BEGAN)
        #: Unlike `duration_ns`, this covers the spans that outlived the outermost ones.
        self.ended = max((node.ended for node in self.nodes if node.is_span or not node.span), default=self.began)
        for node in self.nodes:
            if node.state == NEVER_ENDED:
                node.ended = self.ended
        self.orphans = {root for root in roots if root.span and root.span.parent_span_id}
        self._add_feedback(feedback)
        self.nodes = [node for node, _ in walk(roots)]
        self.cause = _find_cause(self)
        _mark_covered(self.nodes)

    @property
    def events(self) -> Iterator[bus.Event]:
        return (event for node in self.nodes for event in node.events)

    @property
    def is_cut(self) -> bool:
        """Whoever hears a span's end has heard its start, so a rotation or a full buffer took some of the events."""
        return any(node.is_span and node.end and not node.start for node in self.nodes)

    def leading_to(self, is_wanted: Callable[[Node], bool]) -> set[Node]:
        """The wanted nodes, and those above them."""
        found: set[Node] = set()
        for node in reversed(self.nodes):
            if is_wanted(node) or not found.isdisjoint(node.children):
                found.add(node)
        return found

    def _add_feedback(self, feedback: list[bus.FeedbackEvent]) -> None:
        """Last, so that it decides nothing."""
        spans = {node.span.span_id: node for node in self.nodes if node.is_span and node.span}
        top = self.roots[0].children if self.roots else self.roots
        for event in feedback:
            row = _point(event)
            row.began = row.ended = event.timestamp
            (spans[event.span.span_id].children if event.span and event.span.span_id in spans else top).append(row)


def _tops(roots: list[Node]) -> list[Node]:
    """The outermost nodes of which something is known."""
    tops, pending = [], roots[::-1]
    while pending:
        if (node := pending.pop()).state == UNKNOWN:
            pending += reversed(node.children)
        else:
            tops.append(node)
    return tops


def _mark_covered(nodes: list[Node]) -> None:
    reader, calls = CallReader[None](), []
    paid = [(event, node) for node in nodes for event in (node.start, node.end) if event and bus.paid_call(event)]
    for event, node in sorted(paid, key=lambda pair: in_order_heard(pair[0])):
        calls.append((node, reader.close(event) if isinstance(event, bus.EndSpanEvent) else reader.open(event)))
    for node, call in calls:
        node.is_covered = call.state in (CallState.COVERED, CallState.CORRECTED)


def in_order_heard(event: bus.Event) -> tuple[int, bool]:
    """The sort key that gives events back the order in which a live listener heard them."""
    return event.timestamp, isinstance(event, bus.EndSpanEvent)


def walk(roots: list[Node]) -> Iterator[tuple[Node, int]]:
    """Depth first, with each node's depth. Not recursive, as a runaway agent may nest without limit."""
    pending = [(root, 0) for root in reversed(roots)]
    while pending:
        node, depth = pending.pop()
        yield node, depth
        pending += ((child, depth + 1) for child in reversed(node.children))


def build_runs(events: Iterable[bus.Event], has_row: Callable[[bus.Event], bool]) -> list[Run]:
    """Oldest first. `has_row` picks the events within spans that are nodes too."""
    traces: dict[str, dict[str, Node]] = {}
    feedback: dict[str, list[bus.FeedbackEvent]] = {}
    loose: list[bus.Event] = []
    for event in events:
        if event.span is None:
            loose.append(event)
            continue
        spans = traces.setdefault(event.span.trace_id, {})
        if isinstance(event, bus.FeedbackEvent):
            feedback.setdefault(event.span.trace_id, []).append(event)
            continue
        node = spans.get(event.span.span_id) or spans.setdefault(event.span.span_id, Node(event.span, is_span=True))
        if not isinstance(event, bus.StartSpanEvent | bus.EndSpanEvent):
            node.children.append(_point(event)) if has_row(event) else node.events.append(event)
        elif not event.owns_span:
            node.children.append(_point(event))
        else:
            node.events.append(event)
            node.span = event.span  # another event may have named it by its ids alone
            if isinstance(event, bus.EndSpanEvent):
                node.end = event
            else:
                node.start = event
    runs = [Run(trace_id, _link(spans), feedback.get(trace_id, ())) for trace_id, spans in traces.items()]
    return sorted([*runs, Run(None, _loose_rows(loose, has_row))] if loose else runs, key=_BEGAN)


def _loose_rows(events: list[bus.Event], has_row: Callable[[bus.Event], bool]) -> list[Node]:
    rows: list[Node] = []
    for event in sorted(events, key=_TIME):
        if not isinstance(event, CHUNKS) or has_row(event):
            rows.append(_point(event))
            continue
        if not rows or rows[-1].subject:
            rows.append(Node(None))
        rows[-1].events.append(event)
    return rows


def _point(event: bus.Event) -> Node:
    if isinstance(event, bus.EndSpanEvent):
        return Node(event.span, end=event, events=[event])
    return Node(event.span, start=event, events=[event])


def _link(spans: dict[str, Node]) -> list[Node]:
    """Attach each span to its parent, and return those that have none here."""
    parents = {key: node.span.parent_span_id for key, node in spans.items() if node.span}
    reached_from: dict[str, str] = {}
    for first in spans:
        key: str | None = first
        while key is not None and key in spans and key not in reached_from:
            reached_from[key], key = first, parents[key]
        if key is not None and reached_from.get(key) == first:  # ids that were made by hand can form a loop
            parents[key] = None
    roots: list[Node] = []
    for key, node in spans.items():
        parent_id = parents[key]
        (spans[parent_id].children if parent_id in spans else roots).append(node)
        _fold_own_exception(node)
    return roots


def _fold_own_exception(node: Node) -> None:
    """The exception that ended a span needs no row besides the span's. One that was handled in it does."""
    if node.exception:
        for child in node.children:
            if isinstance(child.start, bus.ExceptionRaisedEvent) and _is_same(child.exception, node.exception):
                node.children.remove(child)
                node.events += child.events
                return


def _settle(node: Node) -> None:
    """Order what is in a node, and work out its times. Its children already have theirs."""
    node.events.sort(key=_TIME)
    node.children.sort(key=_BEGAN)
    times = [event.timestamp for event in node.events[:1] + node.events[-1:]]
    if node.end and not node.start:
        times.append(node.end.timestamp - (node.end.duration_ns or 0))
    node.began = min(times + [child.began for child in node.children[:1]])
    node.ended = node.end.timestamp if node.end else max(times + [child.ended for child in node.children])


def _is_same(one: bus.RecordedError | None, other: bus.RecordedError | None) -> bool:
    """Whether these are one exception at two points of its way up, as far as a masked file can tell."""
    return one is not None and other is not None and _identity(one) == _identity(other)


def _identity(error: bus.RecordedError) -> str:
    return repr((error.type_name, error.message, [sorted(frame.items()) for frame in error.frames[-1:]]))


def count_errors(run: Run) -> int:
    """An exception may end spans that stand side by side, but only one of them records it as raised."""
    failed = [
        node for node in run.nodes if node.state == "error" and all(child.state != "error" for child in node.children)
    ]
    raising = {node for node in failed if any(isinstance(event, bus.ExceptionRaisedEvent) for event in node.events)}
    raised = {_identity(node.exception) for node in raising if node.exception}
    return sum(node in raising or not node.exception or _identity(node.exception) not in raised for node in failed)


def _find_cause(run: Run) -> Node | None:
    """The innermost span behind a run that failed or was stopped, or the last to start in one that never ended."""
    state = run.state
    if state == NEVER_ENDED:
        return max((node for node in reversed(run.nodes) if node.state == NEVER_ENDED), key=_BEGAN, default=None)
    if state in ("ok", "interrupted", UNKNOWN):
        return None
    if state == STOPPED:
        stopped = [node for node in reversed(run.nodes) if node.end and stop_of(node.end) == run.stopped_by]
        return min(stopped, key=_ENDED, default=None)
    tops = [top for top in _tops(run.roots) if top.state == state and top.ended >= run.facts.went_on_at]
    node = min(tops, key=_ENDED, default=None)
    while node and (culprit := _culprit(node)):
        node = culprit
    return node


def _culprit(node: Node) -> Node | None:
    ended = [child for child in node.children if child.ended <= node.ended or node.span is None]
    if same := [child for child in ended if _is_same(child.exception, node.exception) and child.state != "ok"]:
        last = max(same, key=_ENDED)
        # Of those that failed side by side, the first is what ended the parent.
        return min((child for child in same if child.ended >= last.began), key=_ENDED)
    if node.state != "error":
        return None
    # Another exception left this span. It wraps a child's, unless work went on after that child, or its text says no.
    last_began = max((child.began for child in node.children if child.is_span), default=0)
    text = node.exception.traceback if node.exception and not bus.is_masked(node.exception.traceback) else ""
    wrapped = [
        child
        for child in node.children
        if child.state == "error"
        and child.ended >= last_began
        and not (text and child.exception and child.exception.type_name not in text)
    ]
    return min(wrapped, key=_ENDED, default=None)
