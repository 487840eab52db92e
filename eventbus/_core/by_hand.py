"""Knows of paid calls that are recorded by hand, before their request or after it, so that each is billed once."""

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
        self._heard_by = _blocks_here()

    def end(self, event: Any = None) -> None:
        on_end, self.on_end, self._is_over = self.on_end, None, True
        if on_end:
            on_end(event)


class LoneRequest:
    """A request that no span stood for. The program may record it by hand once it has the reply."""

    def __init__(self) -> None:
        self._heard_by, self._marks = _blocks_here(), set[int]()
        _lone.set(self)

    def note_reply(self, model_id: str, reply: Any) -> None:
        if reply.token_usage:
            self._marks = {_mark(name, reply, text) for name in (model_id, reply.model_id) for text in ("", str(reply))}


_latest: ContextVar[HandRecorded | None] = ContextVar("eventbus.recorded_by_hand", default=None)
_lone: ContextVar[LoneRequest | None] = ContextVar("eventbus.lone_request", default=None)


def _blocks_here() -> set[object]:
    return {block.origin for block in scope_var.get().live_blocks()}


def _mark(model_id: str, reply: Any, text: str) -> int:
    return hash((model_id, reply.token_usage.input_tokens, reply.token_usage.output_tokens or 0, text))


def bill_if_repeated(model_id: str, reply: Any) -> dict[str, Any]:
    """A bill of nothing, if this is the model, usage and text of the last request here, which all open blocks have."""
    if (request := _lone.get()) is None or not getattr(reply, "token_usage", None):
        return {}
    marks, request._marks = request._marks, set()
    text = str(reply) if hasattr(reply, "message") else ""
    is_repeat = _mark(model_id, reply, text) in marks and _blocks_here() <= request._heard_by
    return {"token_usage": type(reply.token_usage)(0, 0), "reported_cost": None} if is_repeat else {}


def note_start(start: Any) -> None:
    if not start.owns_span and start._refusable:
        if (earlier := _latest.get()) and earlier.seat:
            earlier.end()
        _latest.set(HandRecorded(start))


def note_refusal(event: Any) -> None:
    if (call := _latest.get()) and call.start_id == event.event_id:
        call.end()


def note_end(end: Any) -> None:
    if end.owns_span:
        return
    is_chat, call = hasattr(end, "completion"), _latest.get()
    had_request = call and call.seat and not call._is_over
    if call and call.is_chat == is_chat:
        call.end(end)
    own, model = (end.completion, end.llm) if is_chat else (end, end.model)
    if not had_request and (bill := bill_if_repeated(model.model_id, own)):
        set_bill(end, bill)


def set_bill(end: Any, bill: dict[str, Any]) -> None:
    """Correct an end event that was made by hand, before anyone has heard it."""
    for name, value in ({"completion": end.completion._with(**bill)} if hasattr(end, "completion") else bill).items():
        object.__setattr__(end, name, value)


def recorded_by_hand(*, is_chat: bool) -> HandRecorded | None:
    """The call of this kind that was started by hand here and has not ended, if every open block heard it."""
    call = _latest.get()
    if call is None or call._is_over or not call._within.is_open or call.is_chat != is_chat:
        return None
    return call if _blocks_here() <= call._heard_by else None
