"""The tap on DSPy's own socket client. A response's body is an iterator of bytes, which are decompressed already."""

import dataclasses
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from eventbus._support.patches import Function, Patches
from eventbus._wire.answers import Answer
from eventbus._wire.exchange import Exchange
from eventbus._wire.sending import Sending, intercept_url
from eventbus._wire.taps.httpx_body import Pieces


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
        body = _Watched(response._chunks, response._release, exchange)
        response._chunks, response._release = body, body.release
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
        with await sending.astart(None):
            if sending.answer:
                response = _played(transports.AsyncTransportResponse, sending.answer, _release_nothing)
            else:
                response = await send(transport, request)
            return _watched(sending, response)

    return observed


async def _release_nothing(was_read: bool) -> None:
    pass


@dataclasses.dataclass
class _Watched:
    _chunks: Any
    _release: Function
    _exchange: Exchange

    def __iter__(self) -> Iterator[bytes]:
        try:
            for content in self._chunks:
                self._exchange.feed(content)
                yield content
            self._exchange.end_of_body()
        except BaseException as error:
            self._exchange.end(error)
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for content in self._chunks:
                self._exchange.feed(content)
                yield content
            self._exchange.end_of_body()
        except BaseException as error:
            self._exchange.end(error)
            raise

    def release(self, was_read: bool) -> Any:
        """Returns what an async response awaits."""
        try:
            return self._release(was_read)
        finally:
            self._exchange.closed()
