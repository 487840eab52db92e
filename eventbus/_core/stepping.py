"""Runs each step of a generator or coroutine in one private context, whoever drives it."""

import sys
import types
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from typing import Any

# Given a call's arguments, returns what to enter, in the private context, around the whole run.
Surround = Callable[[tuple[Any, ...], dict[str, Any]], AbstractContextManager[Any]]


def step_in(context: Context, steps: Any) -> Generator[Any, Any, Any]:
    """`yield from steps`, with each step run in `context`."""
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
    return (yield from step_in(context, awaitable))


def private_generator(function: Callable[..., Any], surround: Surround) -> Callable[..., Generator[Any, Any, Any]]:
    def surrounded(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Generator[Any, Any, Any]:
        with surround(args, kwargs) as set_result:
            result = yield from function(*args, **kwargs)
            if set_result:
                set_result(result)
            return result

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from step_in(copy_context(), surrounded(args, kwargs)))

    return generator


def private_async_generator(
    function: Callable[..., Any], surround: Surround
) -> Callable[..., AsyncGenerator[Any, Any]]:
    async def generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        context = copy_context()
        manager = context.run(surround, args, kwargs)
        context.run(manager.__enter__)
        try:
            inner = context.run(function, *args, **kwargs)
            step = _first_step(inner)
            while True:
                try:
                    yielded = await await_in(context, step)
                except StopAsyncIteration:
                    break
                try:
                    sent = yield yielded
                except GeneratorExit:
                    await await_in(context, inner.aclose())
                    raise
                except BaseException as error:
                    step = inner.athrow(error)
                else:
                    step = inner.asend(sent)
        except BaseException as error:
            context.run(manager.__exit__, type(error), error, error.__traceback__)
            raise
        context.run(manager.__exit__, None, None, None)

    return generator


def _first_step(inner: AsyncGenerator[Any, Any]) -> Any:
    """Start it hidden from the event loop, which would otherwise close it in the wrong context."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda generator: None)
    try:
        return inner.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
