"""The delivery that is under way on this call stack: a thread's, or a greenlet's."""

import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

Receipt = Callable[[], Awaitable[None]]
# Greenlets share a thread, so once they can exist each needs its own state.
GREENLET = "greenlet._greenlet"


class Delivery:
    """One object for each stack is reused, for speed."""

    def __init__(self) -> None:
        #: The event, the blocks that it was recorded in, who has yet to hear it, and what must reach the producer.
        self.event: Any = None
        self.scope: Any = None
        self.remaining: Iterator[Any] | None = None
        self.failures: list[tuple[Any, BaseException]] | None = None
        #: What the listeners of this one delivery tell each other, such as which spend a quota has counted.
        self.notes: dict[object, Any] | None = None
        #: How deep listeners have recorded events of their own, and whether that was cut.
        self.depth = 0
        self.is_cut = False
        #: The event whose listeners' errors may not reach the producer.
        self.quiet_event: Any = None
        #: Set by arecord_event: what full queues and inline listeners want it to await.
        self.receipts: list[Receipt] | None = None
        #: What async listeners may not begin until all have heard the event.
        self.held: list[Any] | None = None
        #: The signal of a failure or a loss that is being sent.
        self.signal: object = None


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.delivery = Delivery()


per_thread = _PerThread()


def current_delivery() -> Delivery:
    getcurrent = getattr(sys.modules.get(GREENLET), "getcurrent", None)
    if getcurrent is None:
        return per_thread.delivery
    state: dict[str, Delivery] = getcurrent().__dict__
    return state.get("eventbus.delivery") or state.setdefault("eventbus.delivery", Delivery())
