"""Ready-made listeners. Each is safe to call from many threads."""

# ruff: noqa: I001
from eventbus import Fanout as Fanout
from eventbus._core.errors import LoopDetected as LoopDetected, SecretFound as SecretFound, ToolDenied as ToolDenied
from eventbus._spend.budget import Budget as Budget
from eventbus._spend.calls import CallCost as CallCost, CostListener as CostListener
from eventbus._spend.limits import BudgetExceeded as BudgetExceeded, QuotaExceeded as QuotaExceeded, Spend as Spend
from eventbus._spend.prices import Price as Price
from eventbus._spend.quota import Quota as Quota
from eventbus._spend.stats import RunStats as RunStats
from eventbus._spend.totals import CallCounts as CallCounts, Totals as Totals
from eventbus.listeners._callbacks import CallbackHandler as CallbackHandler
from eventbus.listeners._guard import Guard as Guard, SecretGuard as SecretGuard
from eventbus.listeners._loop_guard import LoopGuard as LoopGuard
from eventbus.listeners._printer import Printer as Printer
from eventbus.listeners._scratchpad import RunReport as RunReport, Scratchpad as Scratchpad
from eventbus.listeners._structlog import StructlogListener as StructlogListener, add_trace_ids as add_trace_ids
from eventbus.listeners._tool_policy import ToolPolicy as ToolPolicy
