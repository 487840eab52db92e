"""The tap on botocore and aiobotocore. It stands around each attempt, where no refusal is wrapped or retried."""

import inspect
import io
import sys
from typing import Any

from eventbus import RunStopped
from eventbus._support.patches import Function, Patches, through
from eventbus._wire.body import read_whole
from eventbus._wire.sending import Sending, intercept_url, sending_here, tap_on
from eventbus._wire.taps.aiohttp import played_response, watch_response
from eventbus._wire.taps.httpx import watch_body
from eventbus._wire.taps.requests import played_raw, watched_raw


def install(module: Any, patches: Patches) -> None:
    endpoint = getattr(module, "AioEndpoint", None) or module.Endpoint
    is_async = inspect.iscoroutinefunction(endpoint._do_get_response)
    patches.wrap(endpoint, "_do_get_response", tap_on(_intercept, _ended, is_async=is_async))
    patches.wrap(endpoint, "_send", through(_playing_async if is_async else _playing))
    patches.wrap(module, "convert_to_response_dict", through(_converting))


def _intercept(request: Any) -> Sending | None:
    def read_body() -> object:
        body = request.body
        return body.getvalue()[body.tell() :] if isinstance(body, io.BytesIO) else body

    return intercept_url("botocore", request.method, request.url, read_body)


def _ended(sending: Sending, outcome: tuple[Any, BaseException | None]) -> Any:
    """An attempt returns its error, for the retry handler to judge."""
    if isinstance(error := outcome[1], RunStopped):
        raise error
    if error is not None and sending.exchange:
        sending.exchange.end(error)
    return outcome


def _playing(send: Function, endpoint: Any, request: Any) -> Any:
    if (sending := sending_here("botocore")) is None or (answer := sending.answer) is None:
        return send(endpoint, request)
    response_class = sys.modules["botocore.awsrequest"].AWSResponse
    return response_class(request.url, answer.status, answer.headers, played_raw(answer))


async def _playing_async(send: Function, endpoint: Any, request: Any) -> Any:
    if (sending := sending_here("botocore")) is None or (answer := sending.answer) is None:
        return await send(endpoint, request)
    response_class = sys.modules["aiobotocore.awsrequest"].AioAWSResponse
    return response_class(request.url, answer.status, answer.headers, played_response(answer, "POST", request.url))


def _converting(convert: Function, /, response: Any, *args: Any, **kwargs: Any) -> Any:
    """Here botocore has the response, and has yet to wrap a body that streams."""
    sending = sending_here("botocore")
    if exchange := sending and sending.answered(response.status_code, response.headers):
        if response._content is not None:
            read_whole(response._content, exchange)
        elif hasattr(response.raw, "aiter_bytes"):
            watch_body(response.raw, exchange)
        elif hasattr(response.raw, "content"):
            watch_response(response.raw, exchange, is_decoded=False)
        else:
            response.raw = watched_raw(response.raw, exchange, response.status_code, response.headers)
    return convert(response, *args, **kwargs)
