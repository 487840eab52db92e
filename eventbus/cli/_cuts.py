"""Notices the runs whose first events are in none of the files, as after a rotation."""

from eventbus import EndSpanEvent, StartSpanEvent
from eventbus._support.bounded import Bounded
from eventbus._text.terminal import counted


class Cuts:
    """Pairs each span's start with its end, in either order, as files may be given in any."""

    def __init__(self) -> None:
        self._starts: Bounded[str] = Bounded()
        self._ends: Bounded[str] = Bounded()
        self._has_forgotten = False

    def add(self, event: StartSpanEvent | EndSpanEvent) -> None:
        if event.owns_span and (span := event.span):
            is_start = isinstance(event, StartSpanEvent)
            same, opposite = (self._starts, self._ends) if is_start else (self._ends, self._starts)
            if opposite.pop(span.span_id, None) is None and same.add(span.span_id, span.trace_id) and is_start:
                self._has_forgotten = True

    def warning(self) -> str | None:
        if not (runs := len(set(self._ends.values()))):
            return None
        doubt = ", or too many spans were open to tell" * self._has_forgotten
        return f"the totals may be too low: these files lack the beginning of {counted(runs, 'run')}{doubt}"
