"""Runs each step of a generator or coroutine in one private context, whoever drives it."""

import inspect
import sys
import types
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from typing import Any

# Given a call's arguments, returns what to enter around the whole run. If that gives a span, it gets the result.
Surround = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Any]]


class Private:
    """A copy of the current context, with a context manager entered and left inside it."""

    def __init__(self, surround: Surround, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.context = copy_context()
        self._manager = self.context.run(surround, args, kwargs)

    def __enter__(self) -> tuple[Context, Any]:
        return self.context, self.context.run(self._manager.__enter__)

    def __exit__(self, *exception: Any) -> None:
        self.context.run(self._manager.__exit__, *exception)


class Unstarted:
    """Cleans up after a coroutine whose wrapper is dropped or cancelled before its first step."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], if_never_run: Callable[[], object] = tuple) -> None:
        self.coroutine = coroutine
        self._if_never_run = if_never_run

    def __del__(self) -> None:
        if inspect.getcoroutinestate(self.coroutine) == inspect.CORO_CREATED:
            self.coroutine.close()
            self._if_never_run()


def step_in(context: Context, start: Callable[[], Any]) -> Generator[Any, Any, Any]:
    """`yield from start()`, with each step run in `context`."""
    # Made here, just after this generator: the collector finalizes a cycle's older objects first,
    # so this one gets to close it in the right context.
    steps = context.run(start)
    resume, value = steps.send, None
    while True:
        try:
            yielded = context.run(resume, value)
        except StopIteration as stop:
            return stop.value
        try:
            resume, value = steps.send, (yield yielded)
        except GeneratorExit:
            context.run(steps.close)
            raise
        except BaseException as error:
            resume, value = steps.throw, error


@types.coroutine
def await_in(context: Context, awaitable: Any) -> Generator[Any, Any, Any]:
    return (yield from step_in(context, lambda: awaitable))


def private_generator(function: Callable[..., Any], surround: Surround) -> Callable[..., Generator[Any, Any, Any]]:
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with Private(surround, args, kwargs) as (context, block):
            result = yield from step_in(context, lambda: function(*args, **kwargs))
            if block:
                block._keep_result(result)
            return result

    return generator


def private_async_generator(
    function: Callable[..., Any], surround: Surround
) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with Private(surround, args, kwargs) as (context, _):
            inner = context.run(function, *args, **kwargs)
            step = _first_step(inner)
            while True:
                try:
                    yielded = await await_in(context, step)
                except StopAsyncIteration:
                    return
                try:
                    sent = yield yielded
                except GeneratorExit:
                    await await_in(context, inner.aclose())
                    raise
                except BaseException as error:
                    step = inner.athrow(error)
                else:
                    step = inner.asend(sent)

    return generator


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start it hidden from the event loop, which would otherwise close it in the wrong context."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
