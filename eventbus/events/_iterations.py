"""The turns of an agent's or a flow's loop."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from eventbus._core.event import Event
from eventbus._records.annotations import Accepts, Copied, Public
from eventbus._records.bundled import bundled
from eventbus._records.payload import Payload
from eventbus.events._tools import Tool, ToolRequest


@bundled
class AgentExecutionState(Payload):
    """Where an agent's loop stands. A masked dict shows each request's name and id, but not its arguments."""

    curr_iter: Public[int] = 0
    memory: Copied = None
    plan: Copied = None
    tool_call_queue: Public[Accepts[tuple[ToolRequest, ...]]] = attrs.field(default=())
    current_tool_request: Public[ToolRequest | None] = None
    current_retrieved_tools: Public[Accepts[tuple[Tool, ...] | None]] = attrs.field(default=None)


@bundled
class FlowExecutionState(Payload):
    """Where a flow stands."""

    current_step_name: Public[str | None] = None
    step_history: Public[Accepts[tuple[str, ...]]] = attrs.field(default=())
    variable_store: Mapping[str, Any] = attrs.field(factory=dict)
    nesting_level: Public[int] = 0


_AgentStateField: TypeAlias = Accepts[AgentExecutionState]
_FlowStateField: TypeAlias = Accepts[FlowExecutionState]


@bundled
class AgentExecutionIterationStartedEvent(Event):
    """An agent began a turn."""

    execution_state: _AgentStateField


@bundled
class AgentExecutionIterationFinishedEvent(Event):
    """An agent finished a turn."""

    execution_state: _AgentStateField


@bundled
class AgentNextActionDecisionStartEvent(Event):
    """An agent is about to decide what to do next."""

    execution_state: _AgentStateField


@bundled
class AgentDecidedNextActionEvent(Event):
    """An agent decided: to call the tools in its queue, or with `should_yield` to return to its caller."""

    should_yield: Public[bool]
    execution_state: _AgentStateField


@bundled
class FlowExecutionIterationStartedEvent(Event):
    """A flow is about to run its next step."""

    execution_state: _FlowStateField


@bundled
class FlowExecutionIterationFinishedEvent(Event):
    """A flow has run a step."""

    execution_state: _FlowStateField
