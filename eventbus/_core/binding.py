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
from eventbus._support.fork import after_fork, new_lock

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

    __slots__ = ("blocks", "frame", "seat", "subscriptions")

    def __init__(self, scope: Scope, frame: Frame, seat: object) -> None:
        live = scope.live_blocks()
        # A closed block is here for its tripped guard, and needs no lease.
        self.subscriptions = [block.subscriptions if block.is_open else None for block in live]
        self.blocks = tuple([block.origin if block.is_open else block for block in live])
        self.frame = frame
        self.seat = seat

    @classmethod
    def here(cls) -> "Binding":
        return cls(scope_var.get(), live_frame(), seat_var.get())

    def run(self, *call: object) -> "_Run":
        return _Run(self)

    def lease(self) -> "Lease":
        """The caller must release it."""
        with _lock:
            lease = _shared.get(self.blocks) or Lease(self)
            lease.hold()
        return lease

    def wrap(self, work: Any) -> Any:
        if inspect.iscoroutine(work):
            return self._await(Unstarted(work))
        if inspect.isgenerator(work):
            return private_generator(lambda: work, self.run)()
        if inspect.isasyncgen(work):
            return private_async_generator(lambda: work, self.run)()
        if not callable(work):
            raise TypeError(f"expected a function, a coroutine or a generator, got {type(work).__name__}")
        return functools.wraps(work, updated=())(self._wrap_function(work))

    def _wrap_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if inspect.isgeneratorfunction(function):
            return private_generator(function, self.run)
        if inspect.isasyncgenfunction(function):
            return private_async_generator(function, self.run)

        async def bound_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await bound(*args, **kwargs)

        def bound(*args: Any, **kwargs: Any) -> Any:
            result = copy_context().run(self._call, function, args, kwargs)
            return self.wrap(result) if _is_yet_to_run(result) else result

        return bound_coroutine if inspect.iscoroutinefunction(function) else bound

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.run():
            return function(*args, **kwargs)

    async def _await(self, unstarted: Unstarted) -> Any:
        with Private(self.run, (), {}) as (context, _):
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


class Lease:
    """Keeps blocks alive for bound work. It ends once one of them has ended, and no run of work holds it.

    Until then every run under the same blocks shares it, which makes a pool's task cheap.
    """

    def __init__(self, binding: Binding) -> None:
        self._origins = binding.blocks
        self._holders = 0
        pairs = zip(binding.blocks, binding.subscriptions, strict=True)
        self.scope = Scope(tuple(block if held is None else _LeasedBlock(held, block) for block, held in pairs))
        _shared[self._origins] = self
        for block in self._origins:
            block.before_close[self] = self._stop_sharing
        if not all(block.is_open for block in self._origins):
            self._unlist()

    def hold(self) -> None:
        with _lock:
            self._holders += 1

    def release(self) -> None:
        with _lock:
            self._holders -= 1
            is_over = not self._holders and _shared.get(self._origins) is not self
        if is_over:
            for block in self.scope.blocks:
                if block.is_open and block.origin is not block:
                    block.close()

    def _unlist(self) -> None:
        if _shared.get(self._origins) is self:
            del _shared[self._origins]
        for block in self._origins:
            block.before_close.pop(self, None)

    def _stop_sharing(self, closing: Block) -> None:
        with _lock:
            self.hold()
            self._unlist()
        self.release()


# By their blocks, all of which are open.
_shared: dict[tuple[Block, ...], Lease] = {}
_lock = new_lock()
after_fork(_shared.clear)


class _Run(Lifetime):
    """One run of bound work. It keeps the span alive, but not for tasks that the work leaves behind."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    def __enter__(self) -> None:
        binding, frame = self._binding, self._binding.frame
        self._lease = binding.lease()
        scope_var.set(self._lease.scope)
        # Skipping the run that this one was bound under keeps work that resubmits itself flat in memory.
        frame_var.set(Frame(frame.span, self, frame.outer if frame.outer and frame.outer.span is frame.span else frame))
        seat_var.set(binding.seat)

    def __exit__(self, *exception: object) -> None:
        self.is_open, lease = False, self._lease
        del self._binding, self._lease  # copies of the context keep this object
        lease.release()


def _is_yet_to_run(result: object) -> bool:
    if type(result) is GeneratorType:
        return inspect.getgeneratorstate(result) == inspect.GEN_CREATED
    return type(result) in (CoroutineType, AsyncGeneratorType)
