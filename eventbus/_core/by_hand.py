"""Knows of a paid call whose start was recorded by hand, so that its request does not count as another call."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from eventbus._core.scope import scope_var
from eventbus._core.span import live_frame


class HandRecorded:
    """It stands for one request, since a program may record starts and never an end."""

    #: Where that request reports, once one has come. See `_spans/paid.py`.
    seat: Any = None
    #: Takes the end event, or None if none will come.
    on_end: Callable[[Any], None] | None = None
    _is_over = False

    def __init__(self, start: Any) -> None:
        self.start_id, self.span, self.is_chat = start.event_id, start.span, hasattr(start, "prompt")
        self._within = live_frame().lifetime
        self._heard_by = {block.origin for block in scope_var.get().live_blocks()}

    def end(self, event: Any = None) -> None:
        on_end, self.on_end, self._is_over = self.on_end, None, True
        if on_end:
            on_end(event)


_latest: ContextVar[HandRecorded | None] = ContextVar("eventbus.recorded_by_hand", default=None)


def note_start(start: Any) -> None:
    if not start.owns_span and start._refusable:
        if (earlier := _latest.get()) and earlier.seat:
            earlier.end()
        _latest.set(HandRecorded(start))


def note_refusal(event: Any) -> None:
    if (call := _latest.get()) and call.start_id == event.event_id:
        call.end()


def note_end(end: Any) -> None:
    if not end.owns_span and (call := _latest.get()) and call.is_chat == hasattr(end, "completion"):
        call.end(end)


def recorded_by_hand(*, is_chat: bool) -> HandRecorded | None:
    """The call of this kind that was started by hand here and has not ended, if every open block heard it."""
    call = _latest.get()
    if call is None or call._is_over or not call._within.is_open or call.is_chat != is_chat:
        return None
    return call if all(block.origin in call._heard_by for block in scope_var.get().live_blocks()) else None
