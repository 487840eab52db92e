"""Lets a guard wait for a store or a person without blocking the event loop of the code that starts a span."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from eventbus._core.errors import RunStopped, is_interruption, stands_in
from eventbus._core.event import Event
from eventbus._core.signals import report_failure

Wait: TypeAlias = Callable[[], Awaitable[None]]
#: The guard that asked, the start that it heard, and what it wants awaited.
Waits: TypeAlias = list[tuple[object, Event, Wait]]

# On a start event, only while it is being delivered by a producer that can await.
_WAITS = "_waits"


def defer(guard: object, start: Event, wait: Wait) -> bool:
    """Have the producer of `start` await `wait()` before its work begins. A `RunStopped` from that refuses the work.

    Returns False if the producer cannot await. The guard must then decide before it returns.
    """
    waits: Waits | None = start.__dict__.get(_WAITS)
    if waits is not None:
        waits.append((guard, start, wait))
    return waits is not None


def is_deferred(start: Event) -> bool:
    """Whether a guard that heard `start` earlier has yet to answer."""
    return bool(start.__dict__.get(_WAITS))


def collecting(waits: Waits, deliver: Callable[[Event], Any]) -> Callable[[Event], Any]:
    """`deliver`, with what guards defer collected in `waits`."""

    def deliver_and_collect(start: Event) -> Any:
        start.__dict__[_WAITS] = waits
        try:
            return deliver(start)
        finally:
            del start.__dict__[_WAITS]

    return deliver_and_collect


async def await_all(waits: Waits) -> None:
    """In the order in which the guards heard the start. As in delivery, only a refusal reaches the producer."""
    stand_in = None
    for guard, start, wait in waits:
        try:
            await wait()
        except RunStopped as stop:
            stop._guard_id = id(guard)
            if not stands_in(stop):
                raise
            stand_in = stop  # a later guard may yet refuse the tool
        except Exception as error:
            if is_interruption(error) or getattr(guard, "raise_error", False) is True:
                raise
            report_failure(guard, start, error)
    if stand_in:
        raise stand_in
