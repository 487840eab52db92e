"""What every adapter shares: on and off, patching, runs by a foreign id, reading, and never raising into the host."""

from eventbus._support.patches import Patches
from eventbus.adapters._adapter import Adapter
from eventbus.adapters._chat import chat_completion, chat_messages
from eventbus.adapters._errors import contained, refusal_in
from eventbus.adapters._gateways import prefixed_model, unless_zero
from eventbus.adapters._providers import provider_of
from eventbus.adapters._reading import (
    count_at,
    input_only,
    read_or,
    settings_of,
    text_or_none,
    tool_request,
    tools_of,
    usage_or_none,
)
from eventbus.adapters._refusals import Refusals, refusals_unwrapped
from eventbus.adapters._responses import (
    hosted_tool_fees,
    responses_completion,
    responses_messages,
    responses_tool_request,
)
from eventbus.adapters._runs import OpenRuns
from eventbus.adapters._usage import anthropic_usage, field_at, openai_usage, reported_cost
from eventbus.adapters._wrapping import around

__all__ = [
    "Adapter",
    "OpenRuns",
    "Patches",
    "Refusals",
    "anthropic_usage",
    "around",
    "chat_completion",
    "chat_messages",
    "contained",
    "count_at",
    "field_at",
    "hosted_tool_fees",
    "input_only",
    "openai_usage",
    "prefixed_model",
    "provider_of",
    "read_or",
    "refusal_in",
    "refusals_unwrapped",
    "reported_cost",
    "responses_completion",
    "responses_messages",
    "responses_tool_request",
    "settings_of",
    "text_or_none",
    "tool_request",
    "tools_of",
    "unless_zero",
    "usage_or_none",
]
