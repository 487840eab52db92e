"""Ready-made listeners. Each is safe to call from many threads."""

from eventbus import Fanout
from eventbus.listeners._budget import Budget, BudgetExceeded
from eventbus.listeners._callbacks import CallbackHandler
from eventbus.listeners._prices import Price
from eventbus.listeners._printer import Printer
from eventbus.listeners._scratchpad import RunReport, Scratchpad
from eventbus.listeners._stats import RunStats
from eventbus.listeners._structlog import StructlogListener, add_trace_ids
from eventbus.listeners._totals import CallCounts, Totals

__all__ = [
    "Budget",
    "BudgetExceeded",
    "CallCounts",
    "CallbackHandler",
    "Fanout",
    "Price",
    "Printer",
    "RunReport",
    "RunStats",
    "Scratchpad",
    "StructlogListener",
    "Totals",
    "add_trace_ids",
]
