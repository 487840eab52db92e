"""Which runs a recorder writes."""

import inspect
from collections.abc import Callable

from eventbus import Event
from eventbus._spend.prices import Prices
from eventbus._spend.stats import RunStats
from eventbus._support.log import Once, log_failure
from eventbus.recording._report.gate import Judge
from eventbus.recording._report.outcomes import is_failure
from eventbus.recording._report.spend import is_spending, spend_of
from eventbus.recording._report.tally import Tally
from eventbus.recording._summary import RunSummary, summary_fields


class Keeping:
    def __init__(self, keep: Callable[[RunSummary], object] | None, prices: Prices, on_error: bool) -> None:
        if keep is not None and (not callable(keep) or inspect.iscoroutinefunction(keep)):
            raise TypeError("keep is a plain function from a RunSummary to a bool, as in lambda run: run.failed")
        self.keep = keep
        self.prices = prices
        self.on_error = on_error
        self.is_first = Once()

    def new_judge(self, trace_id: str | None, is_cut: bool) -> Judge:
        return _OnError() if self.keep is None else _ByFunction(self, self.keep, trace_id, is_cut)


class _OnError:
    def hear(self, event: Event) -> bool:
        return is_failure(event)

    def decide(self) -> bool:
        return False


class _ByFunction:
    def __init__(
        self, keeping: Keeping, keep: Callable[[RunSummary], object], trace_id: str | None, is_cut: bool
    ) -> None:
        self._keeping = keeping
        self._keep = keep
        self._is_cut = is_cut
        self._run = Tally(trace_id, live=True)
        self._totals = RunStats(prices=keeping.prices)

    def hear(self, event: Event) -> bool:
        self._run.add(event)
        if is_spending(event):
            self._totals(event)
        if not is_failure(event):
            return False
        # An error that is recorded after its run has ended has no later end to wait for.
        is_late = not getattr(event, "owns_span", False) and not self._run.is_open
        return self._keeping.on_error or (is_late and self.decide())

    def decide(self) -> bool:
        try:
            return bool(self._keep(RunSummary(**summary_fields(self._run, spend_of(self._totals, self._is_cut)))))
        except Exception as error:
            if self._keeping.is_first("keep"):
                log_failure("A Recorder's keep function failed. Runs for which it fails are kept.", error=error)
            return True
