"""A context-scoped event bus for programs that run LLMs and agents."""

import importlib as _importlib
import typing as _typing

from eventbus._core.binding import bind, detach
from eventbus._core.delivery import arecord_event, record_event
from eventbus._core.errors import RunCancelled, RunInterrupted, RunStopped
from eventbus._core.event import Event
from eventbus._core.listener import EventListener, GenericEventListener, Listener
from eventbus._core.registration import check_guards, get_event_listeners, has_listeners, register_event_listeners
from eventbus._core.signals import events_dropped, listener_failed, report_dropped, signal_for
from eventbus._core.span import Span, get_current_span
from eventbus._records.annotations import Public
from eventbus._records.layout import is_masked
from eventbus._records.masking.exceptions import RecordedError
from eventbus._records.masking.policy import MASKED, REDACTED, UNMASKED, MaskingPolicy
from eventbus._records.masking.values import MASK
from eventbus._spans.block import SpanBlock
from eventbus._spans.kinds import (
    RunSpanBlock,
    ToolSpanBlock,
    agent_span,
    context_provider_span,
    conversation_span,
    flow_span,
    retrieval_span,
    span,
    step_span,
    tool_confirmation_span,
    tool_span,
)
from eventbus._spans.models import LlmSpanBlock, ModelSpanBlock, llm_span, model_span
from eventbus._support.fork import lazy_import as _lazy_import
from eventbus._support.patches import Undo
from eventbus.events import (
    AgentDecidedNextActionEvent,
    AgentExecutionFinishedEvent,
    AgentExecutionIterationFinishedEvent,
    AgentExecutionIterationStartedEvent,
    AgentExecutionStartedEvent,
    AgentExecutionState,
    AgentNextActionDecisionStartEvent,
    ChargeEvent,
    ContextProvider,
    ContextProviderExecutionRequestEvent,
    ContextProviderExecutionResultEvent,
    Conversation,
    ConversationalComponent,
    ConversationalComponentExecutionFinishedEvent,
    ConversationalComponentExecutionStartedEvent,
    ConversationCreatedEvent,
    ConversationExecutionFinishedEvent,
    ConversationExecutionStartedEvent,
    ConversationMessageAddedEvent,
    ConversationMessageStreamChunkEvent,
    ConversationMessageStreamEndedEvent,
    ConversationMessageStreamStartedEvent,
    CustomEvent,
    EndSpanEvent,
    ExceptionRaisedEvent,
    FeedbackEvent,
    FlowExecutionFinishedEvent,
    FlowExecutionIterationFinishedEvent,
    FlowExecutionIterationStartedEvent,
    FlowExecutionStartedEvent,
    FlowExecutionState,
    JobLostEvent,
    LimitWarningEvent,
    LlmCompletion,
    LlmGenerationRequestEvent,
    LlmGenerationResponseEvent,
    LlmModel,
    LlmOutputParsedEvent,
    LlmOutputParseErrorEvent,
    Message,
    ModelCallEndEvent,
    ModelCallStartEvent,
    PaidCall,
    ProgressEvent,
    Prompt,
    RetrievalResultEvent,
    RetrievalStartEvent,
    Retriever,
    RetryEvent,
    RunFinishedEvent,
    StartSpanEvent,
    Step,
    StepInvocationResultEvent,
    StepInvocationStartEvent,
    StepResult,
    TextEvent,
    TokenUsage,
    Tool,
    ToolConfirmationRequestEndEvent,
    ToolConfirmationRequestStartEvent,
    ToolExecutionResultEvent,
    ToolExecutionStartEvent,
    ToolExecutionStreamingChunkReceivedEvent,
    ToolNotFoundEvent,
    ToolRequest,
    ToolResult,
    paid_call,
)

# These load on first use, which keeps the import quick. Most need asyncio, thread pools or an SDK.
_LAZY = {
    "CancellationToken": "eventbus._spans.cancellation",
    "traced": "eventbus._spans.traced",
    "from_tracing_info": "eventbus._core.rebuild",
    "Fanout": "eventbus._core.fanout",
    "instrument": "eventbus.integrations",
    "uninstrument": "eventbus.integrations",
    "ProcessPoolExecutor": "eventbus.workers._pool",
    "ThreadPoolExecutor": "eventbus._core.threads",
    "propagate_to_threads": "eventbus.integrations.threads",
    "EventIterator": "eventbus._spans.streams",
    "EventStream": "eventbus._spans.streams",
    "iter_events": "eventbus._spans.streams",
    "stream_events": "eventbus._spans.streams",
}
_SUBMODULES = ("adapters", "integrations", "listeners", "recording", "workers")

if _typing.TYPE_CHECKING:
    from eventbus._core.fanout import Fanout
    from eventbus._core.rebuild import from_tracing_info
    from eventbus._core.threads import ThreadPoolExecutor
    from eventbus._spans.cancellation import CancellationToken
    from eventbus._spans.streams import EventIterator, EventStream, iter_events, stream_events
    from eventbus._spans.traced import traced
    from eventbus.integrations import instrument, uninstrument
    from eventbus.integrations.threads import propagate_to_threads
    from eventbus.workers._pool import ProcessPoolExecutor
else:

    def __getattr__(name):
        if name in _SUBMODULES:
            with _lazy_import():
                return _importlib.import_module(f"eventbus.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'eventbus' has no attribute {name!r}")
        with _lazy_import():
            globals()[name] = value = getattr(_importlib.import_module(_LAZY[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *_LAZY})


__all__ = [
    "MASK",
    "MASKED",
    "REDACTED",
    "UNMASKED",
    "AgentDecidedNextActionEvent",
    "AgentExecutionFinishedEvent",
    "AgentExecutionIterationFinishedEvent",
    "AgentExecutionIterationStartedEvent",
    "AgentExecutionStartedEvent",
    "AgentExecutionState",
    "AgentNextActionDecisionStartEvent",
    "CancellationToken",
    "ChargeEvent",
    "ContextProvider",
    "ContextProviderExecutionRequestEvent",
    "ContextProviderExecutionResultEvent",
    "Conversation",
    "ConversationCreatedEvent",
    "ConversationExecutionFinishedEvent",
    "ConversationExecutionStartedEvent",
    "ConversationMessageAddedEvent",
    "ConversationMessageStreamChunkEvent",
    "ConversationMessageStreamEndedEvent",
    "ConversationMessageStreamStartedEvent",
    "ConversationalComponent",
    "ConversationalComponentExecutionFinishedEvent",
    "ConversationalComponentExecutionStartedEvent",
    "CustomEvent",
    "EndSpanEvent",
    "Event",
    "EventIterator",
    "EventListener",
    "EventStream",
    "ExceptionRaisedEvent",
    "Fanout",
    "FeedbackEvent",
    "FlowExecutionFinishedEvent",
    "FlowExecutionIterationFinishedEvent",
    "FlowExecutionIterationStartedEvent",
    "FlowExecutionStartedEvent",
    "FlowExecutionState",
    "GenericEventListener",
    "JobLostEvent",
    "LimitWarningEvent",
    "Listener",
    "LlmCompletion",
    "LlmGenerationRequestEvent",
    "LlmGenerationResponseEvent",
    "LlmModel",
    "LlmOutputParseErrorEvent",
    "LlmOutputParsedEvent",
    "LlmSpanBlock",
    "MaskingPolicy",
    "Message",
    "ModelCallEndEvent",
    "ModelCallStartEvent",
    "ModelSpanBlock",
    "PaidCall",
    "ProcessPoolExecutor",
    "ProgressEvent",
    "Prompt",
    "Public",
    "RecordedError",
    "RetrievalResultEvent",
    "RetrievalStartEvent",
    "Retriever",
    "RetryEvent",
    "RunCancelled",
    "RunFinishedEvent",
    "RunInterrupted",
    "RunSpanBlock",
    "RunStopped",
    "Span",
    "SpanBlock",
    "StartSpanEvent",
    "Step",
    "StepInvocationResultEvent",
    "StepInvocationStartEvent",
    "StepResult",
    "TextEvent",
    "ThreadPoolExecutor",
    "TokenUsage",
    "Tool",
    "ToolConfirmationRequestEndEvent",
    "ToolConfirmationRequestStartEvent",
    "ToolExecutionResultEvent",
    "ToolExecutionStartEvent",
    "ToolExecutionStreamingChunkReceivedEvent",
    "ToolNotFoundEvent",
    "ToolRequest",
    "ToolResult",
    "ToolSpanBlock",
    "Undo",
    "agent_span",
    "arecord_event",
    "bind",
    "check_guards",
    "context_provider_span",
    "conversation_span",
    "detach",
    "events_dropped",
    "flow_span",
    "from_tracing_info",
    "get_current_span",
    "get_event_listeners",
    "has_listeners",
    "instrument",
    "is_masked",
    "iter_events",
    "listener_failed",
    "llm_span",
    "model_span",
    "paid_call",
    "propagate_to_threads",
    "record_event",
    "register_event_listeners",
    "report_dropped",
    "retrieval_span",
    "signal_for",
    "span",
    "step_span",
    "stream_events",
    "tool_confirmation_span",
    "tool_span",
    "traced",
    "uninstrument",
]
