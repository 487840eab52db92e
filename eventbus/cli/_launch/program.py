"""The listeners of the program itself, and what it says of them as it ends."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextvars import Context

from eventbus import Listener, events_dropped, register_event_listeners
from eventbus._text.terminal import counted, escape
from eventbus.cli._launch.environment import TICKET, Settings
from eventbus.cli._options import POLICIES
from eventbus.listeners import Budget, Price, Printer, RunStats
from eventbus.recording import Recorder
from eventbus.workers import invite

_NOTHING_HEARD = (
    "no model call was heard. Check that the program got as far as one, that its replies were not cached, and that "
    "`eventbus doctor` can observe its library. Calls over gRPC, a WebSocket or from another language are not heard."
)


class Program:
    def __init__(self, settings: Settings, outer: list[Listener]) -> None:
        """`outer` reports to another `eventbus run` around this one."""
        self._settings, self._folder = settings, tempfile.mkdtemp(prefix="eventbus-run-")
        self._record = settings.record or (settings.page and os.path.join(self._folder, "run.jsonl"))
        self.unheard_path = os.path.join(self._folder, "unheard")
        open(self.unheard_path, "x").close()
        masking = POLICIES[settings.masking]
        prices = {model: Price(**rates) for model, rates in settings.prices.items()}
        self._stats = RunStats(prices=prices)
        self._budget = Budget(cost=settings.budget, prices=prices) if settings.budget else None
        self.listeners: list[Listener] = [*outer, self._stats]
        if self._budget is not None:
            self.listeners.append(self._budget)
        if self._record:
            self.listeners.append(Recorder(self._record, masking, prices=prices, chunks="first"))
        if settings.prints:
            self.listeners.append(Printer(sys.stderr, masking=masking))
        self._dropped: Counter[str] = Counter()
        events_dropped.connect(self._note_dropped)
        # Only children are heard through this block, since it is open in a context that runs nothing else.
        self._context, self._block = Context(), register_event_listeners(self.listeners)
        self._context.run(self._block.__enter__)
        if (ticket := self._context.run(invite)) is None:
            raise OSError("no socket could be made for its children")
        self.ticket = ticket

    def _note_dropped(self, listener: object, *, count: int, reason: str) -> None:
        self._dropped[reason] += count

    def finish(self) -> None:
        try:
            self._context.run(self._block.__exit__)  # which counts a child that is in the middle of a call as lost
            with contextlib.suppress(OSError, ValueError, AttributeError):  # the program has closed it
                sys.stdout.flush()
            lines = [f"eventbus: {escape(remark)}" for remark in self._remarks()]
            if self._has_heard_anything():
                lines[:0] = ["eventbus: totals", *(f"  {line}" for line in str(self._stats).splitlines())]
            with contextlib.suppress(OSError, ValueError):
                print("\n".join(lines), file=sys.__stderr__, flush=True)
            if self._settings.page and self._record and self._has_heard_anything():
                self._write_page(self._record, self._settings.page)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _has_heard_anything(self) -> bool:
        return self._stats.duration_ns is not None

    def _remarks(self) -> Iterator[str]:
        stats = self._stats
        if not any(calls.total or calls.refused for calls in (stats.llm_calls, stats.model_calls)):
            yield _NOTHING_HEARD
        if self._budget is not None and self._budget.tripped:
            yield f"the budget of ${self._settings.budget} was reached"
        if stats.calls_missing_price > stats.calls_missing_usage:
            rows = stats.by_model.items()
            models = ", ".join(name for name, row in rows if row.calls_missing_price > row.calls_missing_usage)
            lacking = "the cost and the budget lack" if self._budget is not None else "the cost lacks"
            yield f"{lacking} {models or 'some calls'}: use --price MODEL=IN,OUT, and see `eventbus doctor`"
        with contextlib.suppress(OSError), open(self.unheard_path, errors="replace") as file:
            for reason, count in Counter(file.read().splitlines()).items():
                yield f"{counted(count, 'child interpreter')} went unheard and unguarded: {reason}"
        for reason, count in self._dropped.copy().items():
            yield f"{counted(count, 'event')} lost: {reason}"
        if self._settings.record and self._has_heard_anything():
            yield f"recorded in {self._settings.record}"

    def _write_page(self, record: str, page: str) -> None:
        """In a fresh interpreter, because the program may have left this one in any state."""
        command = [sys.executable, "-P", "-m", "eventbus", "view", record, "-o", page]
        environment = {name: value for name, value in os.environ.items() if name != TICKET}
        subprocess.run([*command, "--masking", self._settings.masking], env=environment, stdin=subprocess.DEVNULL)
