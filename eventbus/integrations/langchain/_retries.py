"""Keeps LangChain's retry loops from retrying a guard's refusal, and reports the retries that have no callback."""

import sys
from typing import Any

from eventbus import RetryEvent, RunStopped, record_event
from eventbus._support.patches import Function
from eventbus.adapters import Adapter, contained, refusal_in


def _is_final_refusal(error: BaseException | None) -> bool:
    """One that is due only to calls in flight may well pass at the next try."""
    refusal = refusal_in(error) if isinstance(error, BaseExceptionGroup) else error
    return isinstance(refusal, RunStopped) and not getattr(refusal, "temporary", False)


def passing_refusals(adapter: Adapter, should_retry: Function) -> Function:
    """For a loop that asks this while it handles the error. A mere "no" would let some turn it into a reply."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if adapter.is_heard and _is_final_refusal(sys.exception()):
            raise
        return should_retry(*args, **kwargs)

    return wrapper


def stopping_at_refusals(adapter: Adapter, make_retrying: Function) -> Function:
    """For `with_retry`, which makes a tenacity loop for each call."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        retrying = make_retrying(*args, **kwargs)
        if adapter.is_heard:
            stop = retrying.stop
            retrying.stop = lambda state: _is_final_refusal(state.outcome.exception()) or stop(state)
        return retrying

    return wrapper


def reporting_waits(adapter: Adapter, calculate_delay: Function) -> Function:
    """The retry middlewares ask for a delay once for each retry, while they handle the error."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        delay = calculate_delay(*args, **kwargs)
        if adapter.is_heard:
            with contained("a middleware's retry"):
                record_event(RetryEvent(attempt=args[0] + 1, exception=sys.exception(), wait_seconds=float(delay)))
        return delay

    return wrapper
