"""How failures and the end of a run are told to the browser."""

import asyncio
from typing import Any

import eventbus
from eventbus import MaskingPolicy
from eventbus._text.describe import unless_masked
from eventbus.adapters import refusal_in

_STOPS = (eventbus.RunStopped, asyncio.CancelledError)


def outcome_of(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        outcomes = set(map(outcome_of, error.exceptions))
        return next(outcome for outcome in ("error", "interrupted", "cancelled") if outcome in outcomes)
    if isinstance(error, eventbus.RunInterrupted):
        return "interrupted"
    return "cancelled" if isinstance(error, _STOPS) else "error"


def stop_in(error: BaseException) -> str | None:
    """The public name of the guard that raised this, as in an end event's `stopped_by`."""
    refusal = refusal_in(error)
    return refusal._stopped_by if refusal else None


def describe_error(error: BaseException | None, outcome: str, masking: MaskingPolicy) -> dict[str, str]:
    """The `code` is the exception's type, and the `message` is its text if the policy allows that."""
    if error is None or outcome != "error":
        return {"code": outcome, "message": "It failed." if outcome == "error" else f"It was {outcome}."}
    info = eventbus.ExceptionRaisedEvent(exception=error, span=None).to_tracing_info(masking=masking)
    return {"code": str(info["exception.type"]), "message": str(info["exception.message"])}


def questions_in(error: BaseException | None, masking: MaskingPolicy) -> dict[str, dict[str, Any]]:
    """What each of LangGraph's `interrupt()` calls asks, as an interrupt's fields, by the id that resumes it."""
    pauses = error.args[0] if isinstance(error, eventbus.RunInterrupted) and error.args else None
    questions: dict[str, dict[str, Any]] = {}
    for pause in pauses if isinstance(pauses, list | tuple) else ():
        if isinstance(getattr(pause, "id", None), str):
            value = unless_masked(masking.apply(getattr(pause, "value", None), "data"))
            is_text = value is None or isinstance(value, str)
            questions[pause.id] = {"message": value} if is_text else {"metadata": {"value": value}}
    return questions
