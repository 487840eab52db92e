"""How failures and the end of a run are told to the browser."""

import asyncio
from typing import Any

from ag_ui import core as ag

import eventbus
from eventbus import MASK, UNMASKED, LlmModel, MaskingPolicy, TokenUsage

_STOPS = (eventbus.RunStopped, asyncio.CancelledError)


def outcome_of(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        outcomes = set(map(outcome_of, error.exceptions))
        return next(outcome for outcome in ("error", "interrupted", "cancelled") if outcome in outcomes)
    if isinstance(error, eventbus.RunInterrupted):
        return "interrupted"
    return "cancelled" if isinstance(error, _STOPS) else "error"


def describe_error(error: BaseException | None, outcome: str, masking: MaskingPolicy) -> dict[str, str]:
    """The `code` is the exception's type, and the `message` is its text if the policy allows that."""
    if error is None or outcome != "error":
        return {"code": outcome, "message": "It failed." if outcome == "error" else f"It was {outcome}."}
    info = eventbus.ExceptionRaisedEvent(exception=error, span=None).to_tracing_info(masking=masking)
    return {"code": str(info["exception.type"]), "message": str(info["exception.message"])}


def unless_masked(value: Any) -> Any:
    return None if value == MASK else value


def describe_usage(totals: dict[LlmModel, TokenUsage]) -> list[ag.TokenUsage] | None:
    described = [
        ag.TokenUsage(
            provider=UNMASKED.apply(llm.provider),
            model=UNMASKED.apply(llm.model_id),
            input_tokens=_count(usage.input_tokens),
            output_tokens=_count(usage.output_tokens),
            total_tokens=_count(usage.total_tokens),
            reasoning_tokens=_count(usage.reasoning_tokens),
            cached_input_tokens=_count(usage.cached_tokens),
            cache_write_input_tokens=_count(usage.cache_write_tokens),
        )
        for llm, usage in totals.items()
    ]
    return described or None


def _count(tokens: int | None) -> int | None:
    """The protocol refuses what JavaScript cannot count, and a provider's bad figure must not end the stream."""
    return tokens if tokens is not None and 0 <= tokens < 2**53 else None
