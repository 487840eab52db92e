"""Wrappers for the SDKs' methods. Each passes straight through unless an observed call is under way."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from eventbus._records.masking.exceptions import was_abandoned
from eventbus.adapters import read_or, refusal_in, refusals_unwrapped
from eventbus.integrations._sdk.call import EXCHANGE, SdkCall
from eventbus.integrations._sdk.streams import Decoding, SdkExchange

Method = Callable[..., Any]

_BY_US = Decoding.BY_US
_call_var: ContextVar[SdkCall | None] = ContextVar("eventbus.sdk_call", default=None)


def _call_of(client: object) -> SdkCall | None:
    call = _call_var.get()
    return call if call and call.client is client else None


def _exchange_of(response: object) -> SdkExchange | None:
    try:
        exchange = response.extensions.get(EXCHANGE)  # type: ignore[attr-defined]
    except AttributeError:
        return None
    return exchange if type(exchange) is SdkExchange else None


@contextmanager
def _observing(call: SdkCall | None) -> Iterator[None]:
    outer = _call_var.get()
    _call_var.set(call)
    try:
        with refusals_unwrapped() if call else nullcontext():
            yield
    except BaseException as error:
        if call:
            call.raised(error)
        raise
    else:
        if call:
            call.returned()
    finally:
        # Resetting the variable would fail for an abandoned coroutine that is closed in another context.
        if _call_var.get() is call:
            _call_var.set(outer)


def request(begin: Callable[[Any, Any], SdkCall | None], original: Method) -> Method:
    """Wraps the SDK's `request`, which holds its retry loop."""

    def observed(client: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        with _observing(begin(client, options)):
            return original(client, cast_to, options, *args, **kwargs)

    async def observed_async(client: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        with _observing(begin(client, options)):
            return await original(client, cast_to, options, *args, **kwargs)

    return observed_async if inspect.iscoroutinefunction(original) else observed


def build_request(original: Method) -> Method:
    def observed(client: Any, *args: Any, **kwargs: Any) -> Any:
        built = original(client, *args, **kwargs)
        if call := _call_of(client):
            call.sending(built)
        return built

    return observed


def prepare_request(original: Method) -> Method:
    """Awaits the guards' answers, at the first point after `build_request` where an async client can."""

    async def observed(client: Any, *args: Any, **kwargs: Any) -> Any:
        if (call := _call_of(client)) and call.starts:
            await call.starts.wait()
        return await original(client, *args, **kwargs)

    return observed


def sleep_for_retry(sdk: Any, original: Method) -> Method:
    def observed(client: Any, *args: Any, **kwargs: Any) -> Any:
        if call := _call_of(client):
            if (refusal := refusal_in(sys.exception())) and refusal is not call.handled_refusal:
                raise refusal from None  # a tap has refused the request, and the SDK takes that for a lost connection
            error = read_or(None, "a failed attempt", _attempt_error, sdk, client, kwargs.get("response"))
            call.attempt_failed(kwargs.get("retries_taken", 0) + 1, error, was_abandoned=was_abandoned(sys.exception()))
        return original(client, *args, **kwargs)

    return observed


def _attempt_error(sdk: Any, client: Any, response: Any) -> Any:
    """What the SDK would raise with no retries left. The HTTP library's own errors quote the URL."""
    error: Any = sys.exception()
    if response is None and isinstance(error, sdk.APIError):
        return error
    response = getattr(error, "response", None) if response is None else response
    if response is not None:
        return client._make_status_error(f"Error code: {response.status_code}", body=None, response=response)
    error_class = sdk.APITimeoutError if "Timeout" in type(error).__name__ else sdk.APIConnectionError
    return error and error_class(request=getattr(error, "_request", None))


def plan_wait(original: Method) -> Method:
    def observed(client: Any, *args: Any, **kwargs: Any) -> Any:
        plan = original(client, *args, **kwargs)
        if call := _call_of(client):
            seconds = plan[0] if isinstance(plan, tuple) else plan
            call.waiting(float(seconds) if isinstance(seconds, int | float) else None)
        return plan

    return observed


def process_response(original: Method) -> Method:
    def observed(client: Any, *args: Any, **kwargs: Any) -> Any:
        response = kwargs.get("response")
        if (call := _call_of(client)) and response is not None and response.is_success:
            call.answered(response, is_stream=bool(kwargs.get("stream")))
        return original(client, *args, **kwargs)

    return observed


def process_response_data(original: Method) -> Method:
    """Takes each stream event from the SDK, which saves decoding it twice."""

    def observed(client: Any, *, data: Any, cast_to: Any, response: Any, **kwargs: Any) -> Any:
        try:  # this is `_exchange_of`, written out because it runs for every chunk
            exchange = response.extensions.get(EXCHANGE)
        except AttributeError:
            exchange = None
        if type(exchange) is SdkExchange and exchange.decoding is not _BY_US:
            exchange.read_event(data)
        if kwargs:
            return original(client, data=data, cast_to=cast_to, response=response, **kwargs)
        return original(client, data=data, cast_to=cast_to, response=response)  # faster without `**kwargs`

    return observed


def stream_items(original: Method) -> Method:
    """Wraps the generator behind `Stream`, to end the span with the very exception that the caller gets."""

    def observed(stream: Any) -> Any:
        items = original(stream)
        exchange = _exchange_of(stream.response)
        if exchange is None:
            return items
        return exchange.watch_async(items) if inspect.isasyncgen(items) else exchange.watch(items)

    return observed
