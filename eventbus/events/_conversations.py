"""Conversations, and the runs of agents and flows."""

from typing import Annotated, Any

import attrs

from eventbus._core.event import Event
from eventbus._records.annotations import SPARSE, Accepts, Copied, Key, Public
from eventbus._records.bundled import bundled
from eventbus._records.record import Payload
from eventbus.events._base import EndSpanEvent, StartSpanEvent
from eventbus.events._messages import MessagesField


@bundled
class ConversationalComponent(Payload):
    """An agent or a flow. Agent and flow events fill in `type` if it is left out."""

    name: Public[str]
    id: Public[str | None] = None
    type: Public[str | None] = None


@bundled
class Conversation(Payload):
    """One exchange with a user, which may span several runs."""

    conversation_id: Annotated[Public[str], Key("id")]
    name: Public[str | None] = None


def _default_type(event: Any, kind: str) -> None:
    component = event.conversational_component
    if component.type is None:
        object.__setattr__(event, "conversational_component", attrs.evolve(component, type=kind))


@bundled
class ConversationalComponentExecutionStartedEvent(StartSpanEvent):
    """An agent or a flow began to run."""

    conversational_component: Accepts[ConversationalComponent]
    inputs: Annotated[Copied, SPARSE] = None


@bundled
class ConversationalComponentExecutionFinishedEvent(EndSpanEvent):
    """An agent or a flow returned. `execution_status` says why: "finished", or what it now waits for."""

    conversational_component: Accepts[ConversationalComponent]
    execution_status: Public[str] = "finished"
    output: Annotated[Copied, SPARSE] = None
    messages: MessagesField = attrs.field(default=())


@bundled
class AgentExecutionStartedEvent(ConversationalComponentExecutionStartedEvent):
    """An agent began to run."""

    def _complete(self) -> None:
        _default_type(self, "agent")


@bundled
class AgentExecutionFinishedEvent(ConversationalComponentExecutionFinishedEvent):
    """An agent returned."""

    def _complete(self) -> None:
        _default_type(self, "agent")


@bundled
class FlowExecutionStartedEvent(ConversationalComponentExecutionStartedEvent):
    """A flow began to run."""

    def _complete(self) -> None:
        _default_type(self, "flow")


@bundled
class FlowExecutionFinishedEvent(ConversationalComponentExecutionFinishedEvent):
    """A flow returned."""

    def _complete(self) -> None:
        _default_type(self, "flow")


@bundled
class ConversationCreatedEvent(Event):
    """A conversation with an agent or a flow was set up."""

    conversational_component: Accepts[ConversationalComponent]
    inputs: Copied = None
    messages: MessagesField = attrs.field(default=())
    conversation_id: Public[str | None] = None
    nesting_level: Public[int] = 0


@bundled
class ConversationExecutionStartedEvent(StartSpanEvent):
    """A conversation began, or resumed."""

    conversation: Accepts[Conversation]


@bundled
class ConversationExecutionFinishedEvent(EndSpanEvent):
    """A conversation returned to its caller."""

    conversation: Accepts[Conversation]
    execution_status: Public[str] = "finished"
