"""The LangChain runs that are open, and where each new one belongs in the tree."""

import weakref
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from eventbus import Span, SpanBlock, get_current_span, get_event_listeners, has_listeners
from eventbus.integrations._claims import Claim

MakeBlock = Callable[[Span | None], SpanBlock]

# By the id's integer, so that the id object itself can be collected.
_runs: dict[int, "Run"] = {}
_current: ContextVar["Run | None"] = ContextVar("eventbus.langchain_run", default=None)


class Run:
    """An open span, and what the callbacks must remember about it."""

    def __init__(self, block: Any, run_id: UUID, parent: "Run | None") -> None:
        self.block = block
        self.parent = parent
        self.is_open = True
        #: What tells this run's attempts from its siblings', and the attempts that failed among its children.
        self.task: object = None
        self.failures: dict[object, tuple[int, BaseException]] = {}
        self.claim: Claim | None = None
        self.batch: tuple[Claim, ...] = ()
        self.chunks: list[str] = []
        self.chunk_source: str | None = None
        self._key = run_id.int
        self._outer: Run | None = None
        self._outside: _Outside | None = None
        # LangChain never ends the other runs of a batch that fails, but it does let go of their ids.
        self._abandoned = weakref.finalize(run_id, self.end, GeneratorExit())
        _runs[self._key] = self

    def make_current(self, *, may_leak: bool) -> None:
        """`may_leak` is for a run that can stream or batch, and so stays current in code that is not its own."""
        self._outer = _innermost()
        self._outside = _Outside() if may_leak else None
        _current.set(self)
        self.block.make_current()

    def end(self, error: BaseException | None = None) -> None:
        self.is_open = False
        self._abandoned.detach()
        if _runs.get(self._key) is self:
            del _runs[self._key]
        if self.claim:
            self.claim.close()
        # A context can hold this object for long, and must not hold the run's data with it.
        block, self.block, self.parent, self._outside, self.failures = self.block, None, None, None, {}
        if block:
            block.end(error)


class _Outside:
    """The caller's surroundings before a run became current."""

    def __init__(self) -> None:
        self.context: Context = copy_context()
        self.span = get_current_span()
        self.config = var_child_runnable_config.get()
        self.listeners = list(map(id, get_event_listeners()))


def find_run(run_id: UUID | None) -> Run | None:
    return None if run_id is None else _runs.get(run_id.int)


def start_run(make_block: MakeBlock, run_id: UUID, parent_run_id: UUID | None) -> Run | None:
    """Start a run's span, unless nobody listens. Raises what a guard raises."""
    parent = find_run(parent_run_id)
    if parent is None and not has_listeners():
        return None
    return Run(_start_child(make_block, parent) if parent else _start_root(make_block), run_id, parent)


def _innermost() -> Run | None:
    run = _current.get()
    while run and not run.is_open:
        run = run._outer
    return run


def _start_child(make_block: MakeBlock, parent: Run) -> SpanBlock:
    # The parent's own code may have opened spans since, such as a @traced function's.
    is_in_parents_code = _innermost() is parent
    return make_block((is_in_parents_code and get_current_span()) or parent.block.span).start()


def _start_root(make_block: MakeBlock) -> SpanBlock:
    """Start beside, not under, a run that is current only because it is suspended or batched with this one."""
    run, span, outside = _innermost(), get_current_span(), None
    while run and run._outside and span is run.block.span and run._outside.config is var_child_runnable_config.get():
        outside = run._outside
        run, span = run._outer, outside.span
    if outside and span is None and outside.listeners == list(map(id, get_event_listeners())):
        return outside.context.copy().run(make_block(None).start)
    return make_block(span).start()
