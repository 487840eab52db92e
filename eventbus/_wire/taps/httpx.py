"""The tap on httpx and httpx2. It stands between a client and whichever transport that has."""

import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from eventbus._support.patches import Function, Patches
from eventbus._wire import switches
from eventbus._wire.sending import Sending, intercept, sending_here
from eventbus._wire.taps.httpx_body import Pieces, as_body, watch_body
from eventbus._wire.usage_chunk import UsageHider, headers_for


def install(httpx: Any, patches: Patches) -> None:
    for client in (httpx.Client, httpx.AsyncClient):
        patches.wrap(client, "_send_single_request", functools.partial(_sending, httpx))
    patches.wrap(httpx.HTTPTransport, "handle_request", _trying)
    patches.wrap(httpx.AsyncHTTPTransport, "handle_async_request", _trying_async)


def _sending(httpx: Any, send: Function) -> Function:
    def observed(client: Any, request: Any) -> Any:
        sending = _intercept(request) if switches.tapped.is_on else None
        return send(_Tap(httpx, client, sending) if sending else client, request)

    return observed


class _Tap:
    """Stands in for a client and its transport during one request, so it is above a mock that replaces transports."""

    def __init__(self, httpx: Any, client: Any, sending: Sending) -> None:
        self._httpx, self._client, self._sending = httpx, client, sending

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _transport_for_url(self, url: Any) -> "_Tap":
        self._transport = self._client._transport_for_url(url)
        self._sending.is_in_process = "app" in getattr(self._transport, "__dict__", ())
        return self

    def handle_request(self, request: Any) -> Any:
        with self._sending.start(request.headers) as sending:
            response = self._played(sending) or self._transport.handle_request(self._as_sent(sending, request))
            return _watched(sending, response)

    async def handle_async_request(self, request: Any) -> Any:
        with await self._sending.astart(request.headers) as sending:
            response = self._played(sending) or await self._transport.handle_async_request(
                self._as_sent(sending, request)
            )
            return _watched(sending, response)

    def _played(self, sending: Sending) -> Any:
        if (answer := sending.answer) is None:
            return None
        body = as_body(Pieces, type(self._httpx.ByteStream(b"")))(answer.pieces)
        return self._httpx.Response(answer.status, headers=answer.headers, stream=body)

    def _as_sent(self, sending: Sending, request: Any) -> Any:
        if sending.body is None:
            return request
        headers = request.headers.copy()
        headers.update(headers_for(sending.body))
        return self._httpx.Request(
            "POST", request.url, headers=headers, content=sending.body, extensions=request.extensions
        )


def _intercept(request: Any) -> Sending | None:
    # A redirected request has its bytes only in its stream. A body that reading would use up has them nowhere.
    return intercept(
        request.method,
        *address_of(request),
        lambda: getattr(request, "_content", None) or getattr(request.stream, "_stream", None),
    )


def address_of(request: Any) -> tuple[str, str]:
    """The host, and the path as it is sent."""
    parts = request.url._uri_reference  # the public properties decode these, which would cost every request
    return parts.host, parts.path


def _watched(sending: Sending, response: Any) -> Any:
    if exchange := sending.answered(response.status_code, response.headers):
        watch_body(response, exchange)
    if sending.body and response.is_success and "content-encoding" not in response.headers:
        if hasattr(response, "_content"):
            hider = UsageHider()
            response._content = hider.feed(response._content) + hider.feed(b"")
        else:
            response.stream = as_body(_WithoutUsage, type(response.stream))(response.stream)
    return response


class _WithoutUsage:
    def __init__(self, body: Any) -> None:
        self._body, self._hider = body, UsageHider()

    def __iter__(self) -> Iterator[bytes]:
        yield from filter(None, map(self._hider.feed, filter(None, self._body)))
        yield self._hider.feed(b"")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for content in self._body:
            if content and (kept := self._hider.feed(content)):
                yield kept
        yield self._hider.feed(b"")

    def close(self) -> None:
        self._body.close()

    async def aclose(self) -> None:
        await self._body.aclose()


def _trying(send: Function) -> Function:
    """A custom transport may retry through the real one, below the tap."""

    def observed(transport: Any, request: Any) -> Any:
        if (sending := _retried(request)) is None:
            return send(transport, request)
        try:
            response = send(transport, request)
        except Exception as error:
            sending.tried(error)
            raise
        sending.tried(status=response.status_code)
        return response

    return observed


def _trying_async(send: Function) -> Function:
    async def observed(transport: Any, request: Any) -> Any:
        if (sending := _retried(request)) is None:
            return await send(transport, request)
        try:
            response = await send(transport, request)
        except Exception as error:
            sending.tried(error)
            raise
        sending.tried(status=response.status_code)
        return response

    return observed


def _retried(request: Any) -> Sending | None:
    if (sending := sending_here()) is None or not sending.is_for(*address_of(request)):
        return None
    sending.next_try()
    return sending
