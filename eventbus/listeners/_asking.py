"""Calling an approval function, plain or async, without ever blocking an event loop."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

#: How long a loop may take to show that it is not itself waiting for the thread that asks.
_LOOP_SECONDS = 5.0


class CannotWaitError(Exception):
    """No answer can be had without blocking an event loop."""


def running_loop() -> Any:
    """The asyncio loop of this thread, if it has one."""
    asyncio = sys.modules.get("asyncio")
    return asyncio._get_running_loop() if asyncio else None


def _trio() -> Any:
    """The module, if this thread runs under it."""
    trio = sys.modules.get("trio")
    return trio if trio and trio.lowlevel.in_trio_task() else None


async def ask_async(function: Callable[[Any], Any], argument: object) -> Any:
    if inspect.iscoroutinefunction(function):
        return await function(argument)
    to_thread = trio.to_thread.run_sync if (trio := _trio()) else sys.modules["asyncio"].to_thread
    return await _resolved(await to_thread(function, argument))


def ask_blocking(function: Callable[[Any], Any], argument: object, loop: Any) -> Any:
    """An async function runs on `loop` if that is running, since what it waits for is most likely there."""
    if running_loop() or _trio():
        raise CannotWaitError(
            "it needs an approval, and its caller cannot wait for one without blocking the event loop"
        )
    if not inspect.isawaitable(answer := function(argument)):
        return answer
    import asyncio

    if not (loop and loop.is_running()):
        return asyncio.run(_resolved(answer))
    loop.call_soon_threadsafe((is_free := threading.Event()).set)
    if not is_free.wait(_LOOP_SECONDS):
        getattr(answer, "close", int)()
        raise CannotWaitError("it needs an approval, and the event loop that would give it is blocked")
    return copy_context().run(asyncio.run_coroutine_threadsafe, _resolved(answer), loop).result()


async def _resolved(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer
