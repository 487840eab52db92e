"""What every adapter shares: on and off, patching, runs by a foreign id, reading, and never raising into the host."""

from eventbus._support.patches import Patches
from eventbus.adapters._adapter import Adapter
from eventbus.adapters._chat import chat_completion, chat_messages
from eventbus.adapters._errors import contained, refusal_in
from eventbus.adapters._providers import provider_of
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
from eventbus.adapters._usage import anthropic_usage, field_at, openai_usage, reported_cost

__all__ = [
    "Adapter",
    "OpenRuns",
    "Patches",
    "anthropic_usage",
    "chat_completion",
    "chat_messages",
    "contained",
    "count_at",
    "field_at",
    "input_only",
    "openai_usage",
    "provider_of",
    "read_or",
    "refusal_in",
    "reported_cost",
    "settings_of",
    "sum_known",
    "text_or_none",
    "tool_request",
    "tools_of",
    "usage_or_none",
    "warn_unreadable",
]
