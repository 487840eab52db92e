"""Carries the listeners and the current span, or their absence, to work that runs elsewhere or later."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextvars import copy_context
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from eventbus._core.scope import NO_SCOPE, Block, Scope, scope_var
from eventbus._core.span import NO_FRAME, Frame, Lifetime, frame_var, live_frame, seat_var
from eventbus._core.stepping import Private, Unstarted, await_in, private_async_generator, private_generator

_Work = TypeVar("_Work")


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
        self.blocks = [(block, block.subscriptions if block.is_open else None) for block in scope.live_blocks()]
        self.frame = frame
        self.seat = seat

    @classmethod
    def here(cls) -> "Binding":
        return cls(scope_var.get(), live_frame(), seat_var.get())

    def lease(self, *call: object) -> "Lease":
        return Lease(self)

    def wrap(self, work: Any) -> Any:
        if inspect.iscoroutine(work):
            return self._await(Unstarted(work))
        if inspect.isgenerator(work):
            return private_generator(lambda: work, self.lease)()
        if inspect.isasyncgen(work):
            return private_async_generator(lambda: work, self.lease)()
        if not callable(work):
            raise TypeError(f"expected a function, a coroutine or a generator, got {type(work).__name__}")
        return functools.wraps(work, updated=())(self._wrap_function(work))

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function):
            return private_generator(function, self.lease)
        if inspect.isasyncgenfunction(function):
            return private_async_generator(function, self.lease)

        async def bound_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await bound(*args, **kwargs)

        def bound(*args: Any, **kwargs: Any) -> Any:
            result = copy_context().run(self._call, function, args, kwargs)
            return self.wrap(result) if _is_yet_to_run(result) else result

        return bound_coroutine if inspect.iscoroutinefunction(function) else bound

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.lease():
            return function(*args, **kwargs)

    async def _await(self, unstarted: Unstarted) -> Any:
        with Private(self.lease, (), {}) as (context, _):
            return await await_in(context, unstarted.coroutine)


def longest_lived(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """The user's own blocks while they are open, rather than those that stand for them in bound work."""
    return tuple(block.origin if block.origin.is_open else block for block in blocks)


class _LeasedBlock(Block):
    """Keeps a block's listeners hearing one run of bound work, also after the block has ended."""

    __slots__ = ()

    def _successor(self) -> Block | None:
        # A task that the work left behind inherits the user's block while that lasts.
        return self.origin if self.origin.is_open else self.left_behind or self.origin.current()


class Lease(Lifetime):
    """One run of bound work. It keeps the blocks and the span alive, but not for tasks that the work leaves behind."""

    def __init__(self, binding: Binding) -> None:
        # A closed block is here for its tripped guard, and needs no lease.
        self.blocks = tuple(each if held is None else _LeasedBlock(held, each.origin) for each, held in binding.blocks)
        self._frame, self._seat = binding.frame, binding.seat

    def __enter__(self) -> None:
        span, outer = self._frame.span, self._frame.outer
        scope_var.set(Scope(self.blocks))
        # Skipping the lease that this one was bound under keeps work that resubmits itself flat in memory.
        frame_var.set(Frame(span, self, outer if outer and outer.span is span else self._frame))
        seat_var.set(self._seat)

    def __exit__(self, *exception: object) -> None:
        blocks, self.blocks, self.is_open = self.blocks, (), False
        self._frame, self._seat = NO_FRAME, None
        for block in blocks:
            if block.is_open:
                block.close()


def _is_yet_to_run(result: object) -> bool:
    if type(result) is GeneratorType:
        return inspect.getgeneratorstate(result) == inspect.GEN_CREATED
    return type(result) in (CoroutineType, AsyncGeneratorType)
