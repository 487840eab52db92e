"""The tap on DSPy's own socket client. A response's body is an iterator of bytes, which are decompressed already."""

import asyncio
import contextlib
import functools
from typing import Any

from eventbus._support.patches import Function, Patches
from eventbus._wire.answers import Answer
from eventbus._wire.body import Pieces, Watched
from eventbus._wire.exchange import Closer
from eventbus._wire.sending import Sending, intercept_url, tap_on


def install(transports: Any, patches: Patches) -> None:
    """No body is changed, as DSPy asks for a stream's usage itself."""
    play = functools.partial(_played, transports.TransportResponse, lambda was_read: None)
    patches.wrap(transports.StdlibTransport, "stream", tap_on(_intercept, _watched, is_async=False, play=play))
    play = functools.partial(_played, transports.AsyncTransportResponse, lambda was_read: asyncio.sleep(0))
    patches.wrap(transports.StdlibAsyncTransport, "_do_stream", tap_on(_intercept, _watched, is_async=True, play=play))


def _intercept(request: Any) -> Sending | None:
    return intercept_url("dspy", request.method, request.url, lambda: request.body)


def _played(kind: Any, release: Function, answer: Answer) -> Any:
    head = {"status": answer.status, "reason": "", "headers": list(answer.headers.items()), "http_version": "HTTP/1.1"}
    return kind(**head, chunks=Pieces(answer.pieces), release=release)


def _watched(sending: Sending, response: Any) -> Any:
    if exchange := sending.answered(response.status, {name.lower(): value for name, value in response.headers}):
        response._chunks = Watched(response._chunks, exchange)
        response._release = functools.partial(_releasing, response._release, Closer(exchange))
    return response


def _releasing(release: Function, closer: Closer, was_read: bool) -> Any:
    """Returns what an async response awaits."""
    with contextlib.closing(closer):
        return release(was_read)
