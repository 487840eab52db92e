"""The tap on requests. It stands around `Session.send`, so whichever adapter is mounted is below it."""

import functools
from typing import Any

from eventbus._support.patches import Function, Patches
from eventbus._wire.sending import Sending, intercept_url, sending_here
from eventbus._wire.taps.urllib3_body import WatchedRaw, played_raw, without_usage
from eventbus._wire.usage_chunk import UsageHider, headers_for


def install(requests: Any, patches: Patches) -> None:
    patches.wrap(requests.Session, "send", functools.partial(_sending, requests))
    patches.wrap(requests.adapters.Retry, "increment", _retrying)


def _sending(requests: Any, send: Function) -> Function:
    def observed(session: Any, request: Any, **options: Any) -> Any:
        sending = intercept_url(
            "requests", str(request.method), str(request.url), lambda: getattr(request, "body", None)
        )
        if sending is None:
            return send(session, request, **options)
        with sending.start(request.headers):
            if sending.answer:
                response = requests.adapters.HTTPAdapter().build_response(request, played_raw(sending.answer))
                response = requests.hooks.dispatch_hook("response", request.hooks, response, **options)
                if not options.get("stream", session.stream):
                    response.content  # noqa: B018  (reads the body, as `send` would)
            else:
                sending.next_try()
                response = send(session, _as_sent(sending, request), **options)
            return _watched(sending, response)

    return observed


def _as_sent(sending: Sending, request: Any) -> Any:
    if sending.body:
        request = request.copy()
        request.body = sending.body
        request.headers.update(headers_for(sending.body))
    return request


def _watched(sending: Sending, response: Any) -> Any:
    exchange, encoding = (
        sending.answered(response.status_code, response.headers),
        response.headers.get("content-encoding"),
    )
    hides_usage = sending.body and response.ok and not encoding
    if response._content is False:  # the application will read it
        if exchange:
            response.raw = WatchedRaw(response.raw, exchange, encoding)
        if hides_usage:
            response.raw = without_usage(response.raw, response.status_code, response.headers)
        return response
    if exchange:
        exchange.feed(response._content or b"")
        exchange.end_of_body()
    if hides_usage and response._content:
        hider = UsageHider()
        response._content = hider.feed(response._content) + hider.feed(b"")
    return response


def _retrying(increment: Function) -> Function:
    """urllib3 retries below the tap if an adapter has `max_retries`. It raises here when it will not try again."""

    def observed(retry: Any, *args: Any, **kwargs: Any) -> Any:
        renewed = increment(retry, *args, **kwargs)
        if sending := sending_here("requests"):
            sending.tried(kwargs.get("error"), getattr(kwargs.get("response"), "status", None))
            sending.next_try()
        return renewed

    return observed
