"""What every adapter shares: on and off, patching, runs by a foreign id, reading, and never raising into the host."""

from eventbus._support.patches import Patches
from eventbus.adapters._adapter import Adapter
from eventbus.adapters._errors import contained, refusal_in
from eventbus.adapters._reading import (
    count_at,
    input_only,
    read_or,
    settings_of,
    sum_known,
    text_or_none,
    tool_request,
    tools_of,
    usage_or_none,
    warn_unreadable,
)
from eventbus.adapters._runs import OpenRuns

__all__ = [
    "Adapter",
    "OpenRuns",
    "Patches",
    "contained",
    "count_at",
    "input_only",
    "read_or",
    "refusal_in",
    "settings_of",
    "sum_known",
    "text_or_none",
    "tool_request",
    "tools_of",
    "usage_or_none",
    "warn_unreadable",
]
