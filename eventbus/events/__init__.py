"""The catalogue of events and their payloads. Every name is also importable from `eventbus`."""

# ruff: noqa: I001
from eventbus.events._base import EndSpanEvent as EndSpanEvent, StartSpanEvent as StartSpanEvent
from eventbus.events._conversations import (
    AgentExecutionFinishedEvent as AgentExecutionFinishedEvent,
    AgentExecutionStartedEvent as AgentExecutionStartedEvent,
    Conversation as Conversation,
    ConversationalComponent as ConversationalComponent,
    ConversationalComponentExecutionFinishedEvent as ConversationalComponentExecutionFinishedEvent,
    ConversationalComponentExecutionStartedEvent as ConversationalComponentExecutionStartedEvent,
    ConversationCreatedEvent as ConversationCreatedEvent,
    ConversationExecutionFinishedEvent as ConversationExecutionFinishedEvent,
    ConversationExecutionStartedEvent as ConversationExecutionStartedEvent,
    FlowExecutionFinishedEvent as FlowExecutionFinishedEvent,
    FlowExecutionStartedEvent as FlowExecutionStartedEvent,
)
from eventbus.events._llm import (
    LlmCompletion as LlmCompletion,
    LlmGenerationRequestEvent as LlmGenerationRequestEvent,
    LlmGenerationResponseEvent as LlmGenerationResponseEvent,
    LlmModel as LlmModel,
    LlmOutputParsedEvent as LlmOutputParsedEvent,
    LlmOutputParseErrorEvent as LlmOutputParseErrorEvent,
    Prompt as Prompt,
)
from eventbus.events._messages import (
    ConversationMessageAddedEvent as ConversationMessageAddedEvent,
    ConversationMessageStreamChunkEvent as ConversationMessageStreamChunkEvent,
    ConversationMessageStreamEndedEvent as ConversationMessageStreamEndedEvent,
    ConversationMessageStreamStartedEvent as ConversationMessageStreamStartedEvent,
    Message as Message,
)
from eventbus.events._model_calls import (
    ModelCallEndEvent as ModelCallEndEvent,
    ModelCallStartEvent as ModelCallStartEvent,
    PaidCall as PaidCall,
    paid_call as paid_call,
)
from eventbus.events._notices import (
    CustomEvent as CustomEvent,
    ExceptionRaisedEvent as ExceptionRaisedEvent,
    FeedbackEvent as FeedbackEvent,
    JobLostEvent as JobLostEvent,
    LimitWarningEvent as LimitWarningEvent,
    ProgressEvent as ProgressEvent,
    RetryEvent as RetryEvent,
    RunFinishedEvent as RunFinishedEvent,
    TextEvent as TextEvent,
)
from eventbus.events._steps import (
    AgentDecidedNextActionEvent as AgentDecidedNextActionEvent,
    AgentExecutionIterationFinishedEvent as AgentExecutionIterationFinishedEvent,
    AgentExecutionIterationStartedEvent as AgentExecutionIterationStartedEvent,
    AgentExecutionState as AgentExecutionState,
    AgentNextActionDecisionStartEvent as AgentNextActionDecisionStartEvent,
    ContextProvider as ContextProvider,
    ContextProviderExecutionRequestEvent as ContextProviderExecutionRequestEvent,
    ContextProviderExecutionResultEvent as ContextProviderExecutionResultEvent,
    FlowExecutionIterationFinishedEvent as FlowExecutionIterationFinishedEvent,
    FlowExecutionIterationStartedEvent as FlowExecutionIterationStartedEvent,
    FlowExecutionState as FlowExecutionState,
    RetrievalResultEvent as RetrievalResultEvent,
    RetrievalStartEvent as RetrievalStartEvent,
    Retriever as Retriever,
    Step as Step,
    StepInvocationResultEvent as StepInvocationResultEvent,
    StepInvocationStartEvent as StepInvocationStartEvent,
    StepResult as StepResult,
)
from eventbus.events._tools import (
    Tool as Tool,
    ToolConfirmationRequestEndEvent as ToolConfirmationRequestEndEvent,
    ToolConfirmationRequestStartEvent as ToolConfirmationRequestStartEvent,
    ToolExecutionResultEvent as ToolExecutionResultEvent,
    ToolExecutionStartEvent as ToolExecutionStartEvent,
    ToolExecutionStreamingChunkReceivedEvent as ToolExecutionStreamingChunkReceivedEvent,
    ToolNotFoundEvent as ToolNotFoundEvent,
    ToolRequest as ToolRequest,
    ToolResult as ToolResult,
)
from eventbus.events._usage import ChargeEvent as ChargeEvent, TokenUsage as TokenUsage
