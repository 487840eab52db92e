"""Which runs a recorder writes."""

import inspect
import sys
from collections.abc import Callable

from eventbus import Event
from eventbus._report.outcomes import is_failure
from eventbus._report.spend import is_spending, spend_of
from eventbus._report.tally import Tally
from eventbus._spend.prices import Prices
from eventbus._spend.stats import RunStats
from eventbus._support.log import Once, log_failure
from eventbus.recording._summary import RunSummary, summary_fields


class Keeping:
    def __init__(self, keep: Callable[[RunSummary], object] | None, prices: Prices, on_error: bool) -> None:
        if keep is not None and (not callable(keep) or inspect.iscoroutinefunction(keep)):
            raise TypeError("keep is a plain function from a RunSummary to a bool, as in lambda run: run.failed")
        RunStats(prices=prices)  # which checks them
        self.keep = keep
        self.prices = prices
        self.on_error = on_error
        self.is_first = Once()

    def new_judge(self, trace_id: str | None) -> "_Judge":
        return _Judge(self, trace_id)


class _Judge:
    def __init__(self, keeping: Keeping, trace_id: str | None) -> None:
        self._keeping = keeping
        self._run = Tally(trace_id, live=True)
        self._totals = RunStats(prices=keeping.prices)

    def hear(self, event: Event) -> bool:
        if self._keeping.on_error and is_failure(event):
            return True
        if self._keeping.keep is None:
            return False
        self._run.add(event)
        if is_spending(event):
            self._totals(event)
        # An error that is recorded after its run has ended has no later end to wait for.
        return is_failure(event) and not self._run.is_open and not getattr(event, "owns_span", False) and self.decide()

    def decide(self) -> bool:
        if self._keeping.keep is None:
            return False
        try:
            return bool(self._keeping.keep(RunSummary(**summary_fields(self._run, spend_of(self._totals)))))
        except Exception:
            if self._keeping.is_first("keep"):
                log_failure(
                    "A Recorder's keep function failed. Runs for which it fails are kept.", error=sys.exception()
                )
            return True
