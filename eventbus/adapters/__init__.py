"""What every adapter shares: on and off, patching, runs by a foreign id, reading, and never raising into the host."""

from eventbus._core.errors import ToolAnswer
from eventbus._formats.chat import chat_completion, chat_messages
from eventbus._formats.responses import responses_completion, responses_messages
from eventbus._formats.routes import prefixed_model, provider_of
from eventbus._formats.values import (
    anthropic_usage,
    cut_short,
    field_at,
    openai_usage,
    read_or,
    reported_cost,
    settings_of,
    tool_request,
    tools_of,
)
from eventbus._spans.block import AwaitedStarts, deferrable
from eventbus._support.patches import Patches
from eventbus.adapters._adapter import Adapter, OpenRuns, around
from eventbus.adapters._refusals import Refusals, contained, denial_in, refusal_in, refusals_unwrapped

__all__ = [
    "Adapter",
    "AwaitedStarts",
    "OpenRuns",
    "Patches",
    "Refusals",
    "ToolAnswer",
    "anthropic_usage",
    "around",
    "chat_completion",
    "chat_messages",
    "contained",
    "cut_short",
    "deferrable",
    "denial_in",
    "field_at",
    "openai_usage",
    "prefixed_model",
    "provider_of",
    "read_or",
    "refusal_in",
    "refusals_unwrapped",
    "reported_cost",
    "responses_completion",
    "responses_messages",
    "settings_of",
    "tool_request",
    "tools_of",
]
