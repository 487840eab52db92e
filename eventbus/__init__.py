"""A context-scoped event bus for programs that run LLMs and agents."""

# "X as X" tells type checkers that a name is public, so each is listed once.
# ruff: noqa: I001
import importlib as _importlib
import typing as _typing

from eventbus._core.binding import bind as bind, detach as detach
from eventbus._core.delivery import arecord_event as arecord_event, record_event as record_event
from eventbus._core.errors import (
    RunCancelled as RunCancelled,
    RunInterrupted as RunInterrupted,
    RunStopped as RunStopped,
)
from eventbus._core.event import Event as Event
from eventbus._core.listener import (
    EventListener as EventListener,
    GenericEventListener as GenericEventListener,
    Listener as Listener,
)
from eventbus._core.registration import (
    check_guards as check_guards,
    get_event_listeners as get_event_listeners,
    has_listeners as has_listeners,
    register_event_listeners as register_event_listeners,
)
from eventbus._core.signals import (
    events_dropped as events_dropped,
    listener_failed as listener_failed,
    report_dropped as report_dropped,
    signal_for as signal_for,
)
from eventbus._core.span import Span as Span
from eventbus._core.span import get_current_span as get_current_span
from eventbus._records.annotations import Public as Public
from eventbus._records.record import is_masked as is_masked
from eventbus._records.masking.exceptions import RecordedError as RecordedError
from eventbus._records.masking.policy import (
    MASK as MASK,
    MASKED as MASKED,
    REDACTED as REDACTED,
    UNMASKED as UNMASKED,
    MaskingPolicy as MaskingPolicy,
)
from eventbus._spans.block import SpanBlock as SpanBlock
from eventbus._spans.kinds import (
    RunSpanBlock as RunSpanBlock,
    ToolSpanBlock as ToolSpanBlock,
    agent_span as agent_span,
    context_provider_span as context_provider_span,
    conversation_span as conversation_span,
    flow_span as flow_span,
    retrieval_span as retrieval_span,
    span as span,
    step_span as step_span,
    tool_confirmation_span as tool_confirmation_span,
    tool_span as tool_span,
)
from eventbus._spans.models import (
    LlmSpanBlock as LlmSpanBlock,
    ModelSpanBlock as ModelSpanBlock,
    llm_span as llm_span,
    model_span as model_span,
)
from eventbus._support.fork import lazy_import as _lazy_import
from eventbus._support.patches import Undo as Undo
from eventbus.events import *  # noqa: F403

# These load on first use, which keeps the import quick. Most need asyncio, thread pools or an SDK.
_LAZY = {
    "CancellationToken": "eventbus._spans.cancellation",
    "traced": "eventbus._spans.traced",
    "from_tracing_info": "eventbus._core.rebuild",
    "Fanout": "eventbus._core.delivery",
    "instrument": "eventbus.integrations",
    "uninstrument": "eventbus.integrations",
    "ProcessPoolExecutor": "eventbus.workers._jobs",
    "ThreadPoolExecutor": "eventbus._core.threads",
    "propagate_to_threads": "eventbus.integrations.threads",
    "EventIterator": "eventbus._spans.streams",
    "EventStream": "eventbus._spans.streams",
    "iter_events": "eventbus._spans.streams",
    "stream_events": "eventbus._spans.streams",
}
_SUBMODULES = ("adapters", "integrations", "listeners", "recording", "workers")

if _typing.TYPE_CHECKING:
    from eventbus._core.delivery import Fanout as Fanout
    from eventbus._core.rebuild import from_tracing_info as from_tracing_info
    from eventbus._core.threads import ThreadPoolExecutor as ThreadPoolExecutor
    from eventbus._spans.cancellation import CancellationToken as CancellationToken
    from eventbus._spans.streams import (
        EventIterator as EventIterator,
        EventStream as EventStream,
        iter_events as iter_events,
        stream_events as stream_events,
    )
    from eventbus._spans.traced import traced as traced
    from eventbus.integrations import instrument as instrument, uninstrument as uninstrument
    from eventbus.integrations.threads import propagate_to_threads as propagate_to_threads
    from eventbus.workers._jobs import ProcessPoolExecutor as ProcessPoolExecutor
else:
    __all__ = sorted(name for name in {*globals(), *_LAZY} if not name.startswith("_") and name != "events")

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
