"""Steps, retrievals, and the iterations of an agent or a flow."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import attrs

from eventbus._core.event import Event
from eventbus._records.annotations import Accepts, Copied, Key, Public
from eventbus._records.bundled import bundled
from eventbus._records.record import Payload
from eventbus.events._base import EndSpanEvent, StartSpanEvent
from eventbus.events._tools import Tool, ToolRequest


@bundled
class Step(Payload):
    """A named piece of work."""

    name: Public[str]


@bundled
class StepResult(Payload):
    """What a step produced, and which branch it chose."""

    outputs: Copied
    branch_name: Public[str | None] = None
    step_type: Public[str | None] = None

    _holds_mapping: ClassVar[bool] = True


@bundled
class StepInvocationStartEvent(StartSpanEvent):
    """A step is about to run."""

    step: Accepts[Step]
    inputs: Copied


@bundled
class StepInvocationResultEvent(EndSpanEvent):
    """A step has returned, failed or been cancelled."""

    step: Accepts[Step]
    step_result: Accepts[StepResult]


@bundled
class Retriever(Payload):
    """Something that finds documents for a query."""

    name: Public[str]


@bundled
class ContextProvider(Payload):
    """Something that supplies context to an assistant."""

    name: Public[str]


@bundled
class RetrievalStartEvent(StartSpanEvent):
    """A retriever is about to search."""

    retriever: Accepts[Retriever]
    query: Copied


@bundled
class RetrievalResultEvent(EndSpanEvent):
    """A search ended. `document_count` is filled in when `documents` is a list or a tuple."""

    retriever: Accepts[Retriever]
    documents: Copied
    document_count: Annotated[Public[int | None], Key("documents.count")] = None

    def _complete(self) -> None:
        if self.document_count is None and isinstance(self.documents, list | tuple):
            object.__setattr__(self, "document_count", len(self.documents))


@bundled
class ContextProviderExecutionRequestEvent(StartSpanEvent):
    """A context provider is about to run."""

    context_provider: Accepts[ContextProvider]


@bundled
class ContextProviderExecutionResultEvent(EndSpanEvent):
    """A context provider has returned, failed or been cancelled."""

    context_provider: Accepts[ContextProvider]
    output: Copied


@bundled
class AgentExecutionState(Payload):
    """Where an agent's loop stands. A masked dict shows each request's id, and its name if that tool was retrieved."""

    curr_iter: Public[int] = 0
    memory: Copied = None
    plan: Copied = None
    tool_call_queue: Public[Accepts[tuple[ToolRequest, ...]]] = attrs.field(default=())
    current_tool_request: Public[ToolRequest | None] = None
    current_retrieved_tools: Public[Accepts[tuple[Tool, ...] | None]] = attrs.field(default=None)

    def _tool_names(self) -> list[str]:
        return [tool.name for tool in self.current_retrieved_tools or ()]


@bundled
class FlowExecutionState(Payload):
    """Where a flow stands."""

    current_step_name: Public[str | None] = None
    step_history: Public[Accepts[tuple[str, ...]]] = attrs.field(default=())
    variable_store: Mapping[str, Any] = attrs.field(factory=dict)
    nesting_level: Public[int] = 0


@bundled
class AgentExecutionIterationStartedEvent(Event):
    """An agent began a turn."""

    execution_state: Accepts[AgentExecutionState]


@bundled
class AgentExecutionIterationFinishedEvent(Event):
    """An agent finished a turn."""

    execution_state: Accepts[AgentExecutionState]


@bundled
class AgentNextActionDecisionStartEvent(Event):
    """An agent is about to decide what to do next."""

    execution_state: Accepts[AgentExecutionState]


@bundled
class AgentDecidedNextActionEvent(Event):
    """An agent decided: to call the tools in its queue, or with `should_yield` to return to its caller."""

    should_yield: Public[bool]
    execution_state: Accepts[AgentExecutionState]


@bundled
class FlowExecutionIterationStartedEvent(Event):
    """A flow is about to run its next step."""

    execution_state: Accepts[FlowExecutionState]


@bundled
class FlowExecutionIterationFinishedEvent(Event):
    """A flow has run a step."""

    execution_state: Accepts[FlowExecutionState]
