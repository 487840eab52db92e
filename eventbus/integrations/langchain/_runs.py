"""The LangChain runs that are open, and where each new one belongs in the tree."""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

import eventbus as bus
from eventbus import Span, SpanBlock, get_current_span, get_event_listeners
from eventbus.integrations.langchain._graphs import GraphCall

MakeBlock = Callable[[Span | None], SpanBlock]
# A run's block, and that of the conversation around it if the run began one.
_Blocks = tuple[SpanBlock, SpanBlock | None]
_Start = Callable[[Span | None], _Blocks]

_runs: dict[object, "LangChainRun"] = {}
_place_var: ContextVar["_Place | None"] = ContextVar("eventbus.langchain_run", default=None)


class LangChainRun:
    """An open span, and what the callbacks must remember about it."""

    def __init__(self, block: Any, conversation: SpanBlock | None, run_id: UUID, parent: "LangChainRun | None") -> None:
        self.block = block
        self._conversation = conversation
        self.parent = parent
        #: For a graph's node, the key that its retries share.
        self.task: object = None
        #: By that key, how often a child of this run has failed, and its last error.
        self.failures: dict[object, tuple[int, BaseException]] = {}
        #: For a chain, its input, and the ids of the calls to unknown tools that were reported inside it.
        self.inputs: object = None
        self.unknown_calls: set[str] = set()
        self.graph_call: GraphCall | None = None
        #: For a model's run, its ModelCall.
        self.model_call: Any = None
        self._key = _key(run_id)
        self._place: _Place | None = None
        # LangChain does not end every run, as when a batch fails, but it does let go of their ids.
        self._abandoned = weakref.finalize(run_id, self.end, GeneratorExit()) if isinstance(run_id, UUID) else None
        _runs[self._key] = self

    def make_current(self, *, may_leak: bool) -> None:
        """`may_leak` is for a run that can stream or batch, and so stays current in code that is not its own."""
        self._place = _Place(self.block.span, _Outside() if may_leak else None)
        _place_var.set(self._place)
        self.block.make_current()

    def nearest_graph(self) -> GraphCall | None:
        """The graph whose node this run is part of. What a tool runs is part of none."""
        if self.graph_call or not self.parent or isinstance(self.block, bus.ToolSpanBlock):
            return self.graph_call
        return self.parent.nearest_graph()

    def count_failure(self, task: object, error: BaseException) -> None:
        self.failures[task] = self.failures.get(task, (0,))[0] + 1, error

    def mark_interrupted(self, status: str = "interrupted") -> None:
        for block in filter(None, (self.block, self._conversation)):
            block.set_outcome("interrupted")
            if isinstance(block, bus.RunSpanBlock):
                block.set_status(status)

    def end(self, error: BaseException | None = None) -> None:
        if self._abandoned:
            self._abandoned.detach()
        if _runs.get(self._key) is self:
            _runs.pop(self._key, None)
        if self._place:
            self._place.span = self._place.outside = None
        call, self.model_call, self.parent, self.failures = self.model_call, None, None, {}
        self.inputs = self.graph_call = None
        if call:
            call.finish(error)
        try:
            self.block.end(error)
        finally:
            if self._conversation:
                self._conversation.end(error)


class _Outside:
    """The caller's surroundings before a run became current."""

    def __init__(self) -> None:
        self.context = copy_context()
        self.span = get_current_span()
        self.config = var_child_runnable_config.get()
        self.listeners = list(map(id, get_event_listeners()))


class _Place:
    """A run that is current in some context. Its end empties this, as a variable cannot be reset from elsewhere."""

    def __init__(self, span: Span, outside: _Outside | None) -> None:
        self.span: Span | None = span
        self.outside = outside
        self.outer: _Place | None = _open_place(_place_var.get())


def _open_place(place: _Place | None) -> _Place | None:
    while place and place.span is None:
        place = place.outer
    return place


def _key(run_id: object) -> object:
    """Not the UUID itself, which must be free to be collected. Callers also pass ids as text."""
    return run_id.int if isinstance(run_id, UUID) else run_id


def find_run(run_id: UUID | None) -> LangChainRun | None:
    return _runs.get(_key(run_id))


def current_run() -> LangChainRun | None:
    """The run whose own code this is."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return find_run(getattr(callbacks, "parent_run_id", None))


def is_detached_from_run() -> bool:
    """Whether a run is current here, and yet no span is."""
    return get_current_span() is None and _open_place(_place_var.get()) is not None


def start_run(
    make_block: MakeBlock, run_id: UUID, parent: LangChainRun | None, thread_id: str | None
) -> LangChainRun | None:
    """Start a run's span, unless nobody listens. Raises what a guard raises."""
    if parent is None and not bus.has_listeners():
        return None
    start = functools.partial(_start_blocks, make_block, thread_id)
    if parent is None:
        return LangChainRun(*_start_root(start), run_id, None)
    # The parent's own code may have opened spans since, such as a @traced function's.
    place, span = _open_place(_place_var.get()), parent.block.span
    return LangChainRun(*start((get_current_span() or span) if place and place.span is span else span), run_id, parent)


def _start_blocks(make_block: MakeBlock, thread_id: str | None, parent: Span | None) -> _Blocks:
    if not thread_id or (parent and parent.conversation_id is not None):
        return make_block(parent).start(), None
    conversation = bus.conversation_span(thread_id, parent=parent).start()
    try:
        return make_block(conversation.span).start(), conversation
    except BaseException as error:
        conversation.end(error)
        raise


def _start_root(start: _Start) -> _Blocks:
    """Start beside, not under, a run that is current only because it is suspended or batched with this one."""
    place, span, outside = _open_place(_place_var.get()), get_current_span(), None
    # LangChain sets a new config around the code that belongs to a run.
    config = var_child_runnable_config.get()
    while place and place.span is span and (before := place.outside) and before.config is config:
        place, span, outside = _open_place(place.outer), before.span, before
    if outside and span is None and outside.listeners == list(map(id, get_event_listeners())):
        return outside.context.copy().run(start, None)  # the only way to have no parent here
    return start(span)
