"""Knows of a paid call whose start was recorded by hand, so that the wire does not count its request again."""

from contextvars import ContextVar
from typing import Any

from eventbus._core.span import Lifetime, live_frame


class HandRecorded:
    """It stands for one request, since a program may record starts and never an end."""

    is_waiting = True

    def __init__(self, within: Lifetime) -> None:
        self.within = within


_latest: ContextVar[HandRecorded | None] = ContextVar("eventbus.recorded_by_hand", default=None)


def note_start(start: Any) -> None:
    if not start.owns_span and start._refusable:
        _latest.set(HandRecorded(live_frame().lifetime))


def note_end(end: Any) -> None:
    if not end.owns_span and (call := _latest.get()):
        call.is_waiting = False


def recorded_by_hand() -> HandRecorded | None:
    """The call that was started by hand in this context, if its request is yet to be answered."""
    call = _latest.get()
    return call if call and call.is_waiting and call.within.is_open else None
