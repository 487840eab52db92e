"""A live, indented trace."""

import sys
from collections import Counter
from typing import TextIO

import attrs

import eventbus
from eventbus import MASKED, EndSpanEvent, Event, EventListener, MaskingPolicy, StartSpanEvent
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus._text import CHUNKS, TROUBLE, Description, choose_masking, encodable, format_duration, paint, wants_color

_MAX_INDENT = 20
# Inside a span these add nothing to its own lines. Users' subclasses of them are still shown.
_ROUTINE = {
    eventbus.AgentDecidedNextActionEvent,
    eventbus.AgentExecutionIterationFinishedEvent,
    eventbus.AgentExecutionIterationStartedEvent,
    eventbus.AgentNextActionDecisionStartEvent,
    eventbus.ConversationCreatedEvent,
    eventbus.ConversationMessageStreamEndedEvent,
    eventbus.ConversationMessageStreamStartedEvent,
    eventbus.FlowExecutionIterationFinishedEvent,
    eventbus.FlowExecutionIterationStartedEvent,
}
_ONLY_CONTENT = frozenset({eventbus.ConversationMessageAddedEvent, eventbus.LlmOutputParsedEvent})
_END_MARKS = {"ok": ("✓", "green"), "error": ("✗", "red")}


@attrs.define(eq=False)
class _Node:
    label: str
    span_id: str | None
    #: By id and by label, so that a chain of spans that each outlive their parent is not kept alive.
    parent_id: str | None
    parent_label: str
    depth: int
    started_at: int
    #: Tells apart spans with the same label that are open together.
    number: int = 1
    chunks: int = 0
    first_chunk_ns: int = 0

    def __str__(self) -> str:
        return self.label if self.number == 1 else f"{self.label} #{self.number}"


class Printer(EventListener):
    """Writes a line as each span starts and ends, to `stream` or else to the current `sys.stdout`.

    It shows the content that `masking` lets through, cut at `max_chars`. `verbose` means `masking=REDACTED`.
    """

    def __init__(
        self,
        stream: TextIO | None = None,
        *,
        verbose: bool = False,
        masking: MaskingPolicy | None = None,
        color: bool | None = None,
        max_chars: int = 200,
    ) -> None:
        if stream is not None and not hasattr(stream, "write"):
            raise TypeError(f"Printer writes to a text stream such as sys.stderr, not to {type(stream).__name__}")
        if not isinstance(max_chars, int) or max_chars < 1:
            raise ValueError(f"max_chars must be a positive integer, not {max_chars!r}")
        self._stream = stream
        self._masking = choose_masking(verbose, masking)
        self._color = color
        self._max_chars = max_chars
        self._lock = new_lock()
        self._open: Bounded[_Node] = Bounded()
        self._open_labels: Counter[str] = Counter()
        self._last_numbers: dict[str, int] = {}
        # For each depth, the span that a line indented below it would seem to belong to.
        self._apparent: dict[int, str | None] = {}
        # How many chunks outside any open span the last line stands for.
        self._loose_chunks = 0

    def __call__(self, event: Event) -> None:
        if self._is_absorbed(event):
            return
        described = Description(event, self._masking)
        label, facts, content = described.label, self._facts(event, described), list(described.content(self._max_chars))
        with self._lock:
            if isinstance(event, CHUNKS):
                label, facts, content = "streaming", [], []
            else:
                self._end_loose_chunks(event)
            if isinstance(event, StartSpanEvent):
                node, mark = self._start(event, label), ("▸", "cyan")
            elif isinstance(event, EndSpanEvent):
                node, mark = self._end(event, label), _END_MARKS.get(event.outcome, ("-", "yellow"))
                if node.chunks:
                    which = "1 chunk" if node.chunks == 1 else f"first of {node.chunks:,} chunks"
                    facts.append(f"{which} after {format_duration(node.first_chunk_ns)}")
            else:
                node = self._node(event, label, owns_span=False)
                mark = ("!", "yellow") if isinstance(event, TROUBLE) else ("·", "dim")
            self._write(node, mark, facts, content)
            if isinstance(event, StartSpanEvent) and node.depth < _MAX_INDENT:
                self._apparent[node.depth] = node.span_id

    def _facts(self, event: Event, described: Description) -> list[str]:
        return list(described.facts())

    def _is_absorbed(self, event: Event) -> bool:
        """Whether other lines, such as those of the span around this event, speak for it."""
        with self._lock:
            node = self._open.get(event.span.span_id) if event.span else None
            if node is None:
                self._loose_chunks += isinstance(event, CHUNKS)
                return isinstance(event, CHUNKS) and self._loose_chunks > 1
            if isinstance(event, CHUNKS):
                node.chunks += 1
                if node.chunks == 1:
                    node.first_chunk_ns = max(event.timestamp - node.started_at, 0)
                return True
        return type(event) in _ROUTINE or (type(event) in _ONLY_CONTENT and self._masking is MASKED)

    def _end_loose_chunks(self, event: Event) -> None:
        count, self._loose_chunks = self._loose_chunks, 0
        if count > 1:
            self._write(_Node(f"{count:,} chunks", None, None, "", 0, event.timestamp), ("·", "dim"), [], [])

    def _node(self, event: Event, label: str, *, owns_span: bool) -> _Node:
        span = event.span
        parent = self._open.get(span.parent_span_id if owns_span else span.span_id) if span else None
        span_id = span.span_id if span and owns_span else None
        if parent is None:
            return _Node(label, span_id, None, "", 0, event.timestamp)
        return _Node(label, span_id, parent.span_id, str(parent), parent.depth + 1, event.timestamp)

    def _start(self, event: StartSpanEvent, label: str) -> _Node:
        node = self._node(event, label, owns_span=event.owns_span)
        if event.owns_span and event.span:
            if heard_before := self._open.get(event.span.span_id):
                return heard_before
            self._open_labels[label] += 1
            node.number = self._last_numbers[label] = self._last_numbers.get(label, 0) + 1
            if forgotten := self._open.add(event.span.span_id, node):
                self._release(forgotten)
        return node

    def _end(self, event: EndSpanEvent, label: str) -> _Node:
        node = self._open.pop(event.span.span_id, None) if event.owns_span and event.span else None
        if node is None:
            return self._node(event, label, owns_span=event.owns_span)
        self._release(node)
        return node

    def _release(self, node: _Node) -> None:
        self._open_labels[node.label] -= 1
        if not self._open_labels[node.label]:
            del self._open_labels[node.label], self._last_numbers[node.label]

    def _write(self, node: _Node, mark: tuple[str, str], facts: list[str], content: list[str]) -> None:
        stream = sys.stdout if self._stream is None else self._stream
        if stream is None:  # a program with no console
            return
        color = wants_color(stream) if self._color is None else self._color
        is_misplaced = self._apparent.get(node.depth - 1) != node.parent_id
        self._apparent = {depth: above for depth, above in self._apparent.items() if depth < node.depth}
        indent = "  " * min(node.depth, _MAX_INDENT)
        parts = [
            f"{indent}{paint(*mark, color)} {paint(str(node), 'bold', color)}",
            paint(" · ".join(facts), mark[1] if mark[1] in ("red", "yellow") else "dim", color),
            paint(f"(in {node.parent_label})", "dim", color) if is_misplaced else "",
        ]
        lines = ["  ".join(filter(None, parts)), *(f"{indent}  {paint('│', 'dim', color)} {text}" for text in content)]
        stream.write(encodable("\n".join(lines) + "\n", stream))
        if hasattr(stream, "flush"):
            stream.flush()
