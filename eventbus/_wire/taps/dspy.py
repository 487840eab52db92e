"""The tap on DSPy's own socket client. A response's body is an iterator of bytes, which are decompressed already."""

import functools
from typing import Any

from eventbus._support.patches import Function, Patches
from eventbus._wire.answers import Answer
from eventbus._wire.body import Pieces, Watched
from eventbus._wire.exchange import Exchange
from eventbus._wire.sending import Sending, intercept_url


def install(transports: Any, patches: Patches) -> None:
    patches.wrap(transports.StdlibTransport, "stream", functools.partial(_sending, transports))
    patches.wrap(transports.StdlibAsyncTransport, "_do_stream", functools.partial(_sending_async, transports))


def _intercept(request: Any) -> Sending | None:
    return intercept_url("dspy", request.method, request.url, lambda: request.body)


def _played(kind: Any, answer: Answer, release: Function) -> Any:
    head = {"status": answer.status, "reason": "", "headers": list(answer.headers.items()), "http_version": "HTTP/1.1"}
    return kind(**head, chunks=Pieces(answer.pieces), release=release)


def _watched(sending: Sending, response: Any) -> Any:
    if exchange := sending.answered(response.status, {name.lower(): value for name, value in response.headers}):
        response._chunks = Watched(response._chunks, exchange)
        response._release = functools.partial(_releasing, response._release, exchange)
    return response


def _sending(transports: Any, send: Function) -> Function:
    def observed(transport: Any, request: Any) -> Any:
        if (sending := _intercept(request)) is None:
            return send(transport, request)
        with sending.start(None):  # DSPy asks for a stream's usage itself
            if sending.answer:
                response = _played(transports.TransportResponse, sending.answer, lambda was_read: None)
            else:
                response = send(transport, request)
            return _watched(sending, response)

    return observed


def _sending_async(transports: Any, send: Function) -> Function:
    async def observed(transport: Any, request: Any) -> Any:
        if (sending := _intercept(request)) is None:
            return await send(transport, request)
        async with await sending.astart(None):
            if sending.answer:
                response = _played(transports.AsyncTransportResponse, sending.answer, _release_nothing)
            else:
                response = await send(transport, request)
            return _watched(sending, response)

    return observed


async def _release_nothing(was_read: bool) -> None:
    pass


def _releasing(release: Function, exchange: Exchange, was_read: bool) -> Any:
    """Returns what an async response awaits."""
    try:
        return release(was_read)
    finally:
        exchange.closed()
