"""What every adapter shares: on and off, patching, runs by a foreign id, reading, and never raising into the host."""

# ruff: noqa: I001
from eventbus._core.errors import ToolAnswer as ToolAnswer
from eventbus._formats.chat import chat_completion as chat_completion, chat_messages as chat_messages
from eventbus._formats.responses import (
    responses_completion as responses_completion,
    responses_messages as responses_messages,
)
from eventbus._formats.routes import prefixed_model as prefixed_model, provider_of as provider_of
from eventbus._formats.values import (
    anthropic_usage as anthropic_usage,
    cut_short as cut_short,
    field_at as field_at,
    openai_usage as openai_usage,
    read_or as read_or,
    reported_cost as reported_cost,
    settings_of as settings_of,
    tool_request as tool_request,
    tools_of as tools_of,
)
from eventbus._spans.block import AwaitedStarts as AwaitedStarts, deferrable as deferrable
from eventbus._support.patches import Patches as Patches
from eventbus.adapters._adapter import Adapter as Adapter, OpenRuns as OpenRuns, around as around
from eventbus.adapters._refusals import (
    Refusals as Refusals,
    contained as contained,
    denial_in as denial_in,
    refusal_in as refusal_in,
    refusals_unwrapped as refusals_unwrapped,
)
