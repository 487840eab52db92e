"""The listener that appends events to a file, and which runs it keeps."""

import inspect
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Literal, Self

from eventbus import MASKED, EndSpanEvent, Event, EventListener, FeedbackEvent, MaskingPolicy, report_dropped
from eventbus._records.masking.policy import check_masking
from eventbus._spend.prices import PriceList, Prices
from eventbus._spend.stats import RunStats
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.log import Once, log_failure
from eventbus.recording._files import Appender
from eventbus.recording._gate import Gate, Judge
from eventbus.recording._lines import Line, Tracer
from eventbus.recording._outcomes import RunFacts, is_failure
from eventbus.recording._runs import RunSummary, summary_fields
from eventbus.recording._summary import is_spending, spend_of

_DEFAULT_BACKUPS = 5
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class Recorder(EventListener):
    """Appends each event to a JSON Lines file that only its owner can read. Leaving `with` closes the file.

    At `max_bytes` the file becomes `path.1`, and `backups` such files are kept.

    With `prices`, it writes what each call cost, and readers give that figure. It writes the first chunk of each
    model call, or with `chunks="all"` every one.

    With `only_on_error` it writes only the runs that fail, and with `keep` those for whose `RunSummary` that function
    is true. Until then it holds the newest `buffer_bytes` of each run in memory, for up to `max_traces` runs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        masking: MaskingPolicy = MASKED,
        *,
        max_bytes: int | None = None,
        backups: int | None = None,
        keep: Callable[[RunSummary], object] | None = None,
        prices: Prices = None,
        only_on_error: bool = False,
        buffer_bytes: int = 1 << 20,
        max_traces: int = 1000,
        chunks: Literal["all", "first"] = "first",
    ) -> None:
        check_masking(masking)
        if chunks not in ("all", "first"):
            raise ValueError(f'chunks is "all" or "first", not {chunks!r}')
        limits = {"buffer_bytes": buffer_bytes, "max_traces": max_traces, "max_bytes": max_bytes, "backups": backups}
        for name, limit in limits.items():
            is_unset = limit is None and name in ("max_bytes", "backups")
            if not (is_unset or (isinstance(limit, int) and limit > 0)):
                raise ValueError(f"{name} must be a positive integer, not {limit!r}")
        if keep is not None and (not callable(keep) or inspect.iscoroutinefunction(keep)):
            raise TypeError("keep is a plain function from a RunSummary to a bool, as in lambda run: run.failed")
        if backups and not max_bytes:
            raise ValueError("backups needs max_bytes, the size at which the file rotates")
        if os.fsdecode(path).endswith(".gz"):
            raise ValueError("a Recorder writes plain text, so that a crash loses nothing; compress the file later")
        self.first_chunk_only = chunks == "first"
        self._tracer = Tracer(masking)
        self._prices = None if prices is None else PriceList(prices)
        self._gate: Gate[Line] | None = None
        if only_on_error or keep is not None:
            self._gate = Gate(partial(_new_judge, keep, prices, only_on_error, Once()), buffer_bytes, max_traces)
        self._holds_loose_events = keep is None
        self._no_room = f"the {'only_on_error' if keep is None else 'keep'} buffer was full"
        self._lock = new_lock()
        self._dropped = 0
        self._file = Appender(path, max_bytes, backups or _DEFAULT_BACKUPS)
        _recorders.add(self)

    @property
    def dropped(self) -> int:
        """How many events were lost. Each loss is also sent on `events_dropped`."""
        return self._dropped

    def __call__(self, event: Event) -> None:
        cost = self._prices.cost_at(event) if self._prices and isinstance(event, EndSpanEvent) else None
        line = self._tracer.line(event, cost)
        with self._lock:
            if self._file.is_closed:
                lost, reason = 1, "the recorder is closed"
            elif self._gate is None or isinstance(event, FeedbackEvent) or not (event.span or self._holds_loose_events):
                lost, reason = self._file.append((line,))
            else:
                size = len(line) if isinstance(line, bytes) else line.size
                lost, reason = self._write_held(*self._gate.offer(event, line, size))
            self._dropped += lost
        if lost:
            report_dropped(self, lost, reason)

    def _write_held(self, lines: list[Line], crowded_out: int) -> tuple[int, str]:
        lost, reason = self._file.append(lines) if lines else (0, "")
        return lost + crowded_out, reason or self._no_room

    def close(self) -> None:
        """Close the file, after `keep` has seen the runs that are still open. Later events count as dropped."""
        with self._lock:
            lost, reason = self._write_held(*self._gate.finish()) if self._gate else (0, "")
            self._dropped += lost
            self._file.close()
        if lost:
            report_dropped(self, lost, reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@after_fork
def _disown() -> None:
    """The held events are the parent's to write."""
    for recorder in _recorders:
        if recorder._gate:
            recorder._gate.clear()


def _new_judge(
    keep: Callable[[RunSummary], object] | None,
    prices: Prices,
    on_error: bool,
    is_first: Once,
    trace_id: str | None,
    is_cut: bool,
) -> Judge:
    if keep is None:
        return lambda event: event is not None and is_failure(event)
    run, totals = RunFacts(trace_id, live=True), RunStats(prices=prices)

    def judge(event: Event | None) -> bool:
        if event is not None:
            run.add(event)
            if is_spending(event):
                totals(event)
            if not is_failure(event):
                return False
            # Only an error that is recorded after its run has ended has no later end to wait for.
            if on_error or getattr(event, "owns_span", False) or run.is_open:
                return on_error
        try:
            return bool(keep(RunSummary(**summary_fields(run, spend_of(totals, is_cut)))))
        except Exception as error:
            if is_first("keep"):
                log_failure("A Recorder's keep function failed. Runs for which it fails are kept.", error=error)
            return True

    return judge
