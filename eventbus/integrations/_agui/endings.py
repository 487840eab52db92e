"""How failures and the end of a run are told to the browser."""

import asyncio

import eventbus
from eventbus import MaskingPolicy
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
