"""Carries the listeners and the current span, or their absence, to work that runs elsewhere or later."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from eventbus._core.listener import Route
from eventbus._core.scope import NO_SCOPE, Block, Scope, scope_var
from eventbus._core.span import NO_FRAME, Frame, Lifetime, frame_var, live_frame, seat_var
from eventbus._core.stepping import Private, Unstarted, await_in, private_async_generator, private_generator
from eventbus._support.fork import after_fork

_Work = TypeVar("_Work")
# Blocks, each with the subscriptions that it had when work was bound to it.
_Held = Sequence[tuple[Block, Route | None]]


def bind(work: _Work) -> _Work:
    """Return `work` so that it reports to the listeners and the span that are current now.

    It keeps reporting after the block has ended. `work` is a function of any kind, a coroutine, a
    generator or an async generator. Other context variables are those of the place where it runs.
    """
    return cast(_Work, Binding.here().wrap(work))


def detach(work: _Work) -> _Work:
    """Like `bind`, but `work` starts with no listeners and no span, wherever it runs."""
    return cast(_Work, Binding(NO_SCOPE, NO_FRAME, None).wrap(work))


class Binding:
    """The listeners and the spans of one place, kept for work that runs elsewhere."""

    def __init__(self, scope: Scope, frame: Frame, seat: object) -> None:
        self.lease: Lease = scope.lease if scope.lease and scope.lease.is_shared else Lease.of(scope)
        self.frame = frame
        self.seat = seat

    @classmethod
    def here(cls) -> "Binding":
        return cls(scope_var.get(), live_frame(), seat_var.get())

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function in the current context, whose other variables it may change."""
        lease, lifetime = self.lease.take(), Lifetime()
        try:
            return call_under(lease.scope, self._frame_for(lifetime), self.seat, function, args, kwargs)
        finally:
            lifetime.is_open = False
            lease.release()

    def _run(self, *call: object) -> "_Run":
        return _Run(self)

    def _frame_for(self, run: Lifetime) -> Frame:
        """A run keeps the span current, but not for the tasks that it leaves behind."""
        span, outer = self.frame.span, self.frame.outer
        # Skipping the run that this one was bound under keeps work that resubmits itself flat in memory.
        return Frame(span, run, outer if outer and outer.span is span else self.frame)

    def wrap(self, work: Any) -> Any:
        if inspect.iscoroutine(work):
            return self._await(Unstarted(work))
        if inspect.isgenerator(work):
            return private_generator(lambda: work, self._run)()
        if inspect.isasyncgen(work):
            return private_async_generator(lambda: work, self._run)()
        if not callable(work):
            raise TypeError(f"expected a function, a coroutine or a generator, got {type(work).__name__}")
        return functools.wraps(work, updated=())(self._wrap_function(work))

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function):
            return private_generator(function, self._run)
        if inspect.isasyncgenfunction(function):
            return private_async_generator(function, self._run)

        async def bound_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await bound(*args, **kwargs)

        def bound(*args: Any, **kwargs: Any) -> Any:
            result = copy_context().run(self.call, function, *args, **kwargs)
            return self.wrap(result) if _is_yet_to_run(result) else result

        return bound_coroutine if inspect.iscoroutinefunction(function) else bound

    async def _await(self, unstarted: Unstarted) -> Any:
        with Private(self._run, (), {}) as (context, _):
            return await await_in(context, unstarted.coroutine)


def longest_lived(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """The user's own blocks while they are open, rather than those that stand for them in bound work."""
    return tuple(block.origin if block.origin.is_open else block for block in blocks)


class _LeasedBlock(Block):
    """Stands for a block in bound work, and goes on after that block has ended."""

    def _successor(self) -> Block | None:
        # A task that the work left behind inherits the user's block while that lasts.
        return self.origin if self.origin.is_open else self.left_behind or self.origin.current()


class Lease:
    """Keeps blocks hearing bound work. It ends once one of them has ended, and no run of work holds it.

    Until then all runs under the same blocks share it, which makes a pool's task cheap.
    """

    def __init__(self, blocks: _Held, *, is_shared: bool = False) -> None:
        self._held, self._holders, self.is_shared = blocks, list[None](), is_shared
        self.scope = Scope(tuple(block if held is None else _LeasedBlock(held, block) for block, held in blocks))

    @classmethod
    def of(cls, scope: Scope) -> "Lease":
        # A closed block is here for its tripped guard, and needs no lease.
        held = [
            (each.origin, each.subscriptions) if each.is_open and not each.is_process_wide else (each, None)
            for each in scope.live_blocks()
        ]
        origins = tuple(block for block, _ in held)
        if (lease := _shared.get(origins)) is None:
            lease = _shared[origins] = cls(held, is_shared=True)
            for block in origins:
                block.before_close[lease] = lease._stop_sharing
            if not all(block.is_open for block in origins):
                lease._stop_sharing()
        scope.lease = lease if lease.is_shared else None
        return lease

    def take(self) -> "Lease":
        """Hold this lease, or a new one like it if it has ended. The caller must release it."""
        self.hold()
        if self.is_shared:
            return self
        self.release()
        (fresh := Lease(self._held)).hold()
        return fresh

    def hold(self) -> None:
        self._holders.append(None)  # unlike `+=`, this needs no lock

    def release(self) -> None:
        self._holders.pop()
        if not (self.is_shared or self._holders):
            for block in self.scope.blocks:
                if block.is_open and block.origin is not block:
                    block.close()

    def _stop_sharing(self, closing: Block | None = None) -> None:
        self.hold()
        self.is_shared = False
        _shared.pop(tuple(block for block, _ in self._held), None)
        for block, _ in self._held:
            block.before_close.pop(self, None)
        self.release()


# By their blocks, all of which are open.
_shared: dict[tuple[Block, ...], Lease] = {}
after_fork(_shared.clear)


class _Run(Lifetime):
    """One run of a bound coroutine or generator, entered in its private context."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def __enter__(self) -> None:
        self._lease = self._binding.lease.take()
        enter(self._lease.scope, self._binding._frame_for(self), self._binding.seat)

    def __exit__(self, *exception: object) -> None:
        self.is_open, lease = False, self._lease
        del self._binding, self._lease  # copies of the context keep this object
        lease.release()


def enter(scope: Scope, frame: Frame, seat: object) -> None:
    scope_var.set(scope)
    frame_var.set(frame)
    seat_var.set(seat)


def call_under(scope: Scope, frame: Frame, seat: object, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    tokens = scope_var.set(scope), frame_var.set(frame), seat_var.set(seat)
    try:
        return function(*args, **kwargs)
    finally:
        scope_var.reset(tokens[0])
        frame_var.reset(tokens[1])
        seat_var.reset(tokens[2])


def _is_yet_to_run(result: object) -> bool:
    if type(result) is GeneratorType:
        return inspect.getgeneratorstate(result) == inspect.GEN_CREATED
    return type(result) in (CoroutineType, AsyncGeneratorType)
