"""Ready-made listeners. Each is safe to call from many threads."""

from eventbus import Fanout
from eventbus.listeners._budget import Budget, BudgetExceeded
from eventbus.listeners._prices import Price
from eventbus.listeners._printer import Printer
from eventbus.listeners._stats import RunStats
from eventbus.listeners._totals import CallCounts, Totals

__all__ = ["Budget", "BudgetExceeded", "CallCounts", "Fanout", "Price", "Printer", "RunStats", "Totals"]
