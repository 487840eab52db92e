"""How a caller waits: a task awaits, a thread blocks, and an event loop's thread blocks only so much."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

#: A store that answers this soon is not slow, so waiting for it takes nothing from a loop's allowance.
QUICK_SECONDS = 0.02
# The longer waits of one loop add up to at most this, plus this share of the time that passes.
_STALL_SECONDS = 1.0
_STALL_SHARE = 0.1


class Latch:
    """Set once, from any thread, for one waiter."""

    is_set = False
    #: Time in which this process cannot run counts as one step of a wait at most.
    step_seconds = 3600.0
    _wake: Callable[[], object] | None = None

    def set(self) -> None:
        self.is_set, wake, self._wake = True, self._wake, None
        if wake:
            with contextlib.suppress(RuntimeError):  # the waiter's loop has closed
                wake()

    def wait(self, seconds: float) -> None:
        monkey = sys.modules.get("gevent.monkey")
        if monkey and monkey.is_module_patched("time") and not monkey.is_module_patched("threading"):
            deadline = time.monotonic() + seconds
            while not self.is_set and time.monotonic() < deadline:
                time.sleep(0.0005)  # a real lock would stop the other greenlets too
            return
        (gate := threading.Lock()).acquire()
        self._wake = gate.release
        for step in [max(seconds, 0)] if is_on_a_loop() else self._steps(seconds):
            if not self.is_set:
                gate.acquire(timeout=step)

    async def await_set(self, seconds: float = math.inf) -> None:
        if trio := running_trio():
            event, token = trio.Event(), trio.lowlevel.current_trio_token()
            self._wake = lambda: token.run_sync_soon(event.set)
            for step in self._steps(seconds):
                with trio.move_on_after(step):
                    await event.wait()
        elif loop := running_loop():
            woken = loop.create_future()
            self._wake = lambda: loop.call_soon_threadsafe(woken.set_result, None)
            for step in self._steps(seconds):
                await sys.modules["asyncio"].wait([woken], timeout=step)
        else:
            self.wait(seconds)

    def _steps(self, seconds: float) -> Iterator[float]:
        while seconds > 0 and not self.is_set:
            yield min(seconds, self.step_seconds)
            seconds -= self.step_seconds


class _Allowance(threading.local):
    """How long this thread's event loop may still be blocked, by all stores together."""

    seconds = _STALL_SECONDS
    counted_at = 0.0

    def left(self) -> float:
        now = time.monotonic()
        self.seconds = min(self.seconds + (now - self.counted_at) * _STALL_SHARE, _STALL_SECONDS)
        self.counted_at = now
        return max(self.seconds, 0)

    def use(self, seconds: float) -> None:
        self.left()
        self.seconds -= seconds


loop_allowance = _Allowance()


def is_on_a_loop() -> bool:
    return bool(running_loop() or running_trio())


def running_task() -> Any:
    if loop := running_loop():
        return sys.modules["asyncio"].current_task(loop)
    return (trio := running_trio()) and trio.lowlevel.current_task()


def running_loop() -> Any:
    """The asyncio loop of this thread, if it has one."""
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return find and find()


def running_trio() -> Any:
    try:
        return (trio := sys.modules.get("trio")) and trio.lowlevel.current_task() and trio
    except (RuntimeError, AttributeError):  # trio runs no task here, or is still being imported
        return None
