"""Carries the listeners and the current span, or their absence, to work that runs elsewhere or later."""

import functools
import inspect
from collections.abc import Callable
from contextvars import copy_context
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeVar, cast

from eventbus._carry.stepping import Private, Unstarted, await_in, private_async_generator, private_generator
from eventbus._core.scope import Block, Route, Scope, scope_var
from eventbus._core.span import NO_FRAME, Frame, frame_var, live_frame

_Work = TypeVar("_Work")


def bind(work: _Work) -> _Work:
    """Return `work` so that it reports to the listeners and the span that are current now.

    It keeps reporting after the block has ended. `work` is a function of any kind, a coroutine, a
    generator or an async generator. Other context variables are those of the place where it runs.
    """
    blocks = [(block, block.subscriptions, block.is_open) for block in scope_var.get().live_blocks()]
    return cast(_Work, _Binding(blocks, live_frame()).wrap(work))


def detach(work: _Work) -> _Work:
    """Like `bind`, but `work` starts with no listeners and no span, wherever it runs."""
    return cast(_Work, _Binding([], NO_FRAME).wrap(work))


class _Lease:
    """Keeps blocks and a span alive for one run of bound work, but not for tasks that it leaves behind."""

    def __init__(self, blocks: list[tuple[Block, Route, bool]], frame: Frame) -> None:
        # A closed block is here for its tripped guard, and needs no lease.
        self._blocks = tuple(
            Block(held, block.origin or block) if was_open else block for block, held, was_open in blocks
        )
        self._leased = [block for block, (_, _, was_open) in zip(self._blocks, blocks, strict=True) if was_open]
        # Skipping the lease that this one was bound under keeps work that resubmits itself flat in memory.
        span, _, outer = frame
        self._is_running = [0]
        self._frame = (span, self._is_running, outer if outer and outer[0] is span else frame)

    def __enter__(self) -> None:
        scope_var.set(Scope(self._blocks))
        frame_var.set(self._frame)

    def __exit__(self, *exception: object) -> None:
        self._is_running.clear()
        for block in self._leased:
            block.close()


class _Binding:
    def __init__(self, blocks: list[tuple[Block, Route, bool]], frame: Frame) -> None:
        self._blocks = blocks
        self._frame = frame

    def _lease(self, *call: object) -> "_Lease":
        return _Lease(self._blocks, self._frame)

    def wrap(self, work: Any) -> Any:
        if inspect.iscoroutine(work):
            return self._await(Unstarted(work))
        if inspect.isgenerator(work):
            return private_generator(lambda: work, self._lease)()
        if inspect.isasyncgen(work):
            return private_async_generator(lambda: work, self._lease)()
        if not callable(work):
            raise TypeError(f"expected a function, a coroutine or a generator, got {type(work).__name__}")
        return functools.wraps(work, updated=())(self._wrap_function(work))

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function):
            return private_generator(function, self._lease)
        if inspect.isasyncgenfunction(function):
            return private_async_generator(function, self._lease)

        async def bound_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await bound(*args, **kwargs)

        def bound(*args: Any, **kwargs: Any) -> Any:
            result = copy_context().run(self._call, function, args, kwargs)
            return self.wrap(result) if _is_yet_to_run(result) else result

        return bound_coroutine if inspect.iscoroutinefunction(function) else bound

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lease():
            return function(*args, **kwargs)

    async def _await(self, unstarted: Unstarted) -> Any:
        with Private(self._lease, (), {}) as (context, _):
            return await await_in(context, unstarted.coroutine)


def _is_yet_to_run(result: object) -> bool:
    if type(result) is GeneratorType:
        return inspect.getgeneratorstate(result) == inspect.GEN_CREATED
    return type(result) in (CoroutineType, AsyncGeneratorType)
