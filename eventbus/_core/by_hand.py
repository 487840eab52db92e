"""Knows of a paid call whose start was recorded by hand, so that the wire does not count its request again."""

from contextvars import ContextVar
from typing import Any

from eventbus._core.scope import scope_var
from eventbus._core.span import live_frame


class HandRecorded:
    """It stands for one request, since a program may record starts and never an end."""

    #: Whether an earlier try of the request may have been billed.
    was_lost = False
    _is_over = False

    def __init__(self, start_id: str) -> None:
        self._start_id = start_id
        self._within = live_frame().lifetime
        self._heard_by = {block.origin for block in scope_var.get().live_blocks()}
        # Of several threads that pop it, only one gets it.
        self._place = [True]

    def give_back(self, *, was_lost: bool = False) -> None:
        """The request has failed, so the program may send it again."""
        self.was_lost, self._place = was_lost, [True]


_latest: ContextVar[HandRecorded | None] = ContextVar("eventbus.recorded_by_hand", default=None)


def note_start(start: Any) -> None:
    if not start.owns_span and start._refusable:
        _latest.set(HandRecorded(start.event_id))


def note_refusal(event: Any) -> None:
    if (call := _latest.get()) and call._start_id == event.event_id:
        call._is_over = True


def note_end(end: Any) -> None:
    if not end.owns_span and (call := _latest.get()):
        call._is_over = True


def take_recorded_by_hand() -> HandRecorded | None:
    """Give a request the call that was started by hand here, if no other has it and every open block heard it."""
    call = _latest.get()
    if call is None or call._is_over or not call._within.is_open:
        return None
    if any(block.origin not in call._heard_by for block in scope_var.get().live_blocks()):
        return None
    try:
        call._place.pop()
    except IndexError:
        return None
    return call
