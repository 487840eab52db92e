"""Ready-made listeners. Each is safe to call from many threads."""

from eventbus import Fanout
from eventbus._core.errors import LoopDetected, SecretFound, ToolDenied
from eventbus._spend.budget import Budget
from eventbus._spend.calls import CallCost, CostListener
from eventbus._spend.limits import BudgetExceeded, QuotaExceeded, Spend
from eventbus._spend.prices import Price
from eventbus._spend.quota import Quota
from eventbus._spend.stats import RunStats
from eventbus._spend.totals import CallCounts, Totals
from eventbus.listeners._callbacks import CallbackHandler
from eventbus.listeners._guard import Guard, SecretGuard
from eventbus.listeners._loop_guard import LoopGuard
from eventbus.listeners._printer import Printer
from eventbus.listeners._scratchpad import RunReport, Scratchpad
from eventbus.listeners._structlog import StructlogListener, add_trace_ids
from eventbus.listeners._tool_policy import ToolPolicy

__all__ = [
    "Budget",
    "BudgetExceeded",
    "CallCost",
    "CallCounts",
    "CallbackHandler",
    "CostListener",
    "Fanout",
    "Guard",
    "LoopDetected",
    "LoopGuard",
    "Price",
    "Printer",
    "Quota",
    "QuotaExceeded",
    "RunReport",
    "RunStats",
    "Scratchpad",
    "SecretFound",
    "SecretGuard",
    "Spend",
    "StructlogListener",
    "ToolDenied",
    "ToolPolicy",
    "Totals",
    "add_trace_ids",
]
