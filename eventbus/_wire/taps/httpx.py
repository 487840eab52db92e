"""The tap on httpx and httpx2. It stands between a client and whichever transport that has."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from eventbus._formats.routes import may_be_a_call
from eventbus._support.patches import Function, Patches, through
from eventbus._wire import switches
from eventbus._wire.body import Pieces, Watched, read_whole
from eventbus._wire.exchange import Closer, Exchange
from eventbus._wire.sending import OneCall, Sending, headers_for, intercept, one_call_var, sending_here


def install(httpx: Any, patches: Patches) -> None:
    for client in (httpx.Client, httpx.AsyncClient):
        patches.wrap(client, "_send_single_request", functools.partial(_sending, httpx))
    patches.wrap(httpx.Client, "_send_handling_redirects", through(_redirecting))
    patches.wrap(httpx.AsyncClient, "_send_handling_redirects", through(_redirecting_async))
    patches.wrap(httpx.HTTPTransport, "handle_request", through(_trying))
    patches.wrap(httpx.AsyncHTTPTransport, "handle_async_request", through(_trying_async))


def _sending(httpx: Any, send: Function) -> Function:
    def observed(client: Any, request: Any) -> Any:
        sending = _intercept(request) if switches.tapped.is_on else None
        return send(_Tap(httpx, client, sending) if sending else client, request)

    return observed


def _intercept(request: Any) -> Sending | None:
    url = request.url._uri_reference  # the public properties decode its parts, which would cost every request
    return intercept(request.method, url.host, url.path, lambda: _body_of(request), url.query or "")


def _body_of(request: Any) -> object:
    """A redirected request has its bytes only in its stream. A body that reading would use up has them nowhere."""
    if hasattr(request.stream, "fields"):
        size = f"[{request.headers.get('content-length', 'unknown')} bytes]"
        fields = {field.name: getattr(field, "value", size) for field in request.stream.fields}
        return fields | {"file": size, "stream": fields.get("stream") == "true"}
    return getattr(request, "_content", None) or getattr(request.stream, "_stream", None)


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
        with self._sending.start(request.headers):
            return self._watched(self._played() or self._transport.handle_request(self._as_sent(request)))

    async def handle_async_request(self, request: Any) -> Any:
        async with await self._sending.astart(request.headers):
            return self._watched(self._played() or await self._transport.handle_async_request(self._as_sent(request)))

    def _played(self) -> Any:
        if (answer := self._sending.answer) is None:
            return None
        body = _as_body(Pieces, type(self._httpx.ByteStream(b"")))(answer.pieces)
        return self._httpx.Response(answer.status, headers=answer.headers, stream=body)

    def _as_sent(self, request: Any) -> Any:
        if (body := self._sending.body) is None:
            return request
        headers = request.headers.copy()
        headers.update(headers_for(body))
        return self._httpx.Request("POST", request.url, headers=headers, content=body, extensions=request.extensions)

    def _watched(self, response: Any) -> Any:
        if exchange := self._sending.answered(response.status_code, response.headers):
            watch_body(response, exchange)
        return response


def watch_body(response: Any, exchange: Exchange) -> None:
    if hasattr(response, "_content"):  # a mock has made the response from its content
        response._content = read_whole(response._content, exchange)
    else:
        response.stream = _as_body(_WatchedBody, type(response.stream))(response, exchange)


class _WatchedBody:
    """Takes the place of `response.stream`."""

    _is_started = False

    def __init__(self, response: Any, exchange: Exchange) -> None:
        self._body, self._exchange, self._decode = response.stream, exchange, None
        self._closer = Closer(exchange)
        if encoding := response.headers.get("content-encoding"):
            # A response of the same kind lends its decoder, so whatever the client can decompress, this can.
            twin = type(response)(200, headers={"content-encoding": encoding}, stream=self._body)
            self._decode = functools.partial(_decoded, twin._get_content_decoder())

    @property
    def elapsed(self) -> object:
        """`response.elapsed` looks here."""
        return getattr(self._body, "elapsed", None)

    def __iter__(self) -> Iterator[bytes]:
        return iter(Watched(self._body, self._exchange, self._decode))

    def __aiter__(self) -> AsyncIterator[bytes]:
        # After `[DONE]` an SDK iterates again, only to free the connection.
        was_started, self._is_started = self._is_started, True
        return aiter(self._body) if was_started else Watched(self._body, self._exchange, self._decode)

    def close(self) -> None:
        with contextlib.closing(self._closer):
            self._body.close()

    async def aclose(self) -> None:
        with contextlib.closing(self._closer):
            await self._body.aclose()

    def __del__(self) -> None:
        self._closer.close()


def _decoded(decoder: Any, content: bytes | None) -> bytes:
    decoded = decoder.flush() if content is None else decoder.decode(content)
    return decoded if isinstance(decoded, bytes) else b"".join(decoded)  # httpx2 yields it in pieces


def _with_bases_of(kind: type, like: type) -> Any:
    """httpx and httpx2 each check that a body derives from their own sync or async base class."""
    bases = [cls for cls in like.__mro__ if cls.__name__ in ("SyncByteStream", "AsyncByteStream")]
    return type(kind.__name__, (kind, *bases), {})


_as_body: Callable[[type, type], Any] = functools.cache(_with_bases_of)


def _may_be_redirected(request: Any, options: dict[str, Any]) -> bool:
    """Whether this may be a model call whose client follows redirects, and that is not known as one call already."""
    if not options.get("follow_redirects") or request.method != "POST" or one_call_var.get():
        return False
    return switches.tapped.is_on and may_be_a_call(request.url.host, request.url.path)


def _redirecting(send: Function, /, client: Any, request: Any, *args: Any, **options: Any) -> Any:
    if not _may_be_redirected(request, options):
        return send(client, request, *args, **options)
    with OneCall():
        return send(client, request, *args, **options)


def _redirecting_async(send: Function, client: Any, request: Any, /, *args: Any, **options: Any) -> Any:
    async def as_one_call() -> Any:
        async with OneCall():
            return await send(client, request, *args, **options)

    return as_one_call() if _may_be_redirected(request, options) else send(client, request, *args, **options)


@contextlib.contextmanager
def _one_try(sending: Sending) -> Iterator[None]:
    sending.next_try()
    try:
        yield
    except Exception as error:
        sending.tried(error)
        raise


def _sending_of(request: Any) -> Sending | None:
    """A custom transport may retry through the real one, below the tap."""
    if (sending := sending_here()) is None:
        return None
    url = request.url._uri_reference
    return sending if sending.address == (url.host, url.path) else None


def _trying(send: Function, transport: Any, request: Any) -> Any:
    if (sending := _sending_of(request)) is None:
        return send(transport, request)
    with _one_try(sending):
        response = send(transport, request)
    sending.tried(status=response.status_code)
    return response


async def _trying_async(send: Function, transport: Any, request: Any) -> Any:
    if (sending := _sending_of(request)) is None:
        return await send(transport, request)
    with _one_try(sending):
        response = await send(transport, request)
    sending.tried(status=response.status_code)
    return response
