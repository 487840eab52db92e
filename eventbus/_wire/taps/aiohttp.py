"""The tap on aiohttp, whose responses aiobotocore hands on too."""

import asyncio
import contextlib
import functools
import inspect
import io
import sys
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

import wrapt

from eventbus._support.patches import Function, Patches, through
from eventbus._wire.answers import Answer, is_answering
from eventbus._wire.body import Watched, read_whole
from eventbus._wire.exchange import Closer, Exchange
from eventbus._wire.sending import OneCall, Sending, headers_for, intercept_url, one_call_var


def install(aiohttp: Any, patches: Patches) -> None:
    patches.wrap(aiohttp.ClientSession, "_request", functools.partial(_requesting, aiohttp))
    for name in ("post", "request"):
        patches.wrap(aiohttp.ClientSession, name, through(_above_mocks, aiohttp))


def _above_mocks(aiohttp: Any, call: Function, session: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mock such as vcrpy replaces `_request`, and the tap with it. These methods use only that of their session."""
    if getattr(aiohttp.ClientSession._request, "__code__", None) is _TAP_CODE:
        return call(session, *args, **kwargs)
    request = _requesting(aiohttp, lambda _, *args, **options: session._request(*args, **options))
    return call(SimpleNamespace(_request=functools.partial(request, session)), *args, **kwargs)


def _requesting(aiohttp: Any, request: Function) -> Function:
    async def observed(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url = str(str_or_url)
        if "://" not in url and session._base_url is not None:
            url = str(session._build_url(str_or_url))
        if (sending := intercept_url("aiohttp", method.upper(), url, lambda: _body_in(session, options))) is None:
            return await request(session, method, str_or_url, **options)
        is_decoded = session.auto_decompress if (asked := options.get("auto_decompress")) is None else asked
        middlewares = getattr(session, "_middlewares", ()) if (own := options.get("middlewares")) is None else own
        if middlewares and not is_answering():  # each may send again, or not at all, so the tap goes below them
            options["middlewares"] = (*middlewares, functools.partial(_innermost_middleware, is_decoded=is_decoded))
            async with contextlib.nullcontext() if one_call_var.get() else OneCall():
                return await request(session, method, str_or_url, **options)
        # The headers may be an iterator, which can be read only once.
        headers = options["headers"] = aiohttp.client.CIMultiDict(options.get("headers") or ())
        async with await sending.astart([*session.headers, *headers]):
            if sending.answer:
                response = played_response(sending.answer, method, url)
                await _check_status(response, session, options.get("raise_for_status"))
            else:
                if sending.body:
                    headers.update(headers_for(sending.body))
                    del headers["Content-Length"]  # aiohttp sets it, unless it is told to compress or chunk
                    headers.setdefault("Content-Type", session.headers.get("Content-Type", "application/json"))
                    options |= {"data": sending.body, "json": None}
                response = await request(session, method, str_or_url, **options)
            return _watched(sending, response, is_decoded=is_decoded)

    return observed


_TAP_CODE = _requesting(None, print).__code__


async def _innermost_middleware(request: Any, send: Function, *, is_decoded: bool) -> Any:
    sending = intercept_url("aiohttp", request.method, str(request.url), lambda: getattr(request.body, "_value", None))
    if sending is None:
        return await send(request)
    async with await sending.astart(request.headers):
        if sending.body is None:
            return _watched(sending, await send(request), is_decoded=is_decoded)
        own = request.body._value
        request.headers.update(headers_for(sending.body))
        await request.update_body(sending.body)
        response = await send(request)
        await request.update_body(own)  # or the next try would seem to ask for the usage itself
        return _watched(sending, response, is_decoded=is_decoded)


def _watched(sending: Sending, response: Any, *, is_decoded: bool) -> Any:
    if exchange := sending.answered(response.status, response.headers):
        watch_response(response, exchange, is_decoded=is_decoded)
    return response


def _body_in(session: Any, options: dict[str, Any]) -> object:
    if (document := options.get("json")) is not None:
        return (getattr(session, "_json_serialize_bytes", None) or session.json_serialize)(document)
    body: Any = options.get("data")
    if hasattr(body, "_fields"):  # a form
        return {part["name"]: value if isinstance(value, str) else "[a file]" for part, _, value in body._fields}
    body = getattr(body, "_value", body)  # a payload
    return body.getvalue()[body.tell() :] if isinstance(body, io.BytesIO) else body


async def _check_status(response: Any, session: Any, asked: Any) -> None:
    check = session.raise_for_status if asked is None else asked
    if callable(check):
        await check(response)
    elif check:
        response.raise_for_status()


_READERS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")
# These only make an iterator over one of the methods above, so the stream's own class lends them.
_ITERATORS = ("iter_any", "iter_chunked", "iter_chunks")


class _WatchedStream(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for `response.content`."""

    def __init__(self, stream: Any, exchange: Exchange, *, is_compressed: bool) -> None:
        super().__init__(stream)
        self._self_exchange, self._self_closer, self._self_unread = exchange, Closer(exchange), 0
        self._self_take = exchange.feed_compressed if is_compressed else exchange.feed

    def __getattr__(self, name: str) -> Any:
        if name in _ITERATORS:
            return functools.partial(getattr(self.__class__, name), self)
        found = getattr(self.__wrapped__, name)
        return functools.partial(self._read, found) if name in _READERS else found

    def __aiter__(self) -> Any:
        return self.__class__.__aiter__(self)

    async def _read(self, read: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        try:
            result = await read(*args, **kwargs)
            self._feed(result[0] if type(result) is tuple else result)
        except asyncio.CancelledError:
            raise  # a read that timed out may be tried again, and closing the response ends the span
        except BaseException as error:
            self._self_exchange.end(error)
            raise
        return result

    def read_nowait(self, n: int = -1) -> Any:
        self._feed(content := self.__wrapped__.read_nowait(n))
        return content

    def unread_data(self, data: bytes) -> None:
        self.__wrapped__.unread_data(data)
        self._self_unread += len(data)

    def _feed(self, content: bytes) -> None:
        if self._self_unread:
            content, self._self_unread = content[self._self_unread :], max(self._self_unread - len(content), 0)
        self._self_take(content)
        if self.__wrapped__.at_eof():
            self._self_exchange.end_of_body()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """The response calls this when it is closed or released."""
        self.__wrapped__.set_exception(*args, **kwargs)
        self._self_closer.close()

    def __del__(self) -> None:
        self._self_closer.close()


def watch_response(response: Any, exchange: Exchange, *, is_decoded: bool) -> None:
    is_compressed = not is_decoded and response.headers.get("content-encoding", "identity") != "identity"
    if response._body is not None:  # a `raise_for_status` function or a middleware has read it
        response._body = read_whole(response._body, exchange)
    elif exchange.changes_body:
        decode = exchange.inflate if is_compressed else None
        pieces = Watched(response.content.iter_any(), exchange, decode)
        response.content = _pulled_stream_class()(lambda: anext(pieces, b""), response.content, Closer(exchange))
    else:
        response.content = _WatchedStream(response.content, exchange, is_compressed=is_compressed)


@functools.cache
def _pulled_stream_class() -> Any:
    class PulledStream(sys.modules["aiohttp"].StreamReader):  # type: ignore[misc]
        """Asks `pull` for bytes whenever its reader would wait for the network. Empty bytes are the end."""

        def __init__(self, pull: Callable[[], Awaitable[bytes]], source: Any = None, closer: Any = None) -> None:
            # The protocol is only told when to pause, and nothing here comes unasked.
            idle = SimpleNamespace(_reading_paused=False, connected=True)
            idle.pause_reading = idle.resume_reading = lambda *args, **kwargs: None
            super().__init__(idle, 2**30, loop=asyncio.get_running_loop())
            self._pull, self._source, self._closer = pull, source, closer

        async def _wait(self, func_name: str) -> None:
            self.feed_data(content) if (content := await self._pull()) else self.feed_eof()

        def set_exception(self, *args: Any, **kwargs: Any) -> None:
            super().set_exception(*args, **kwargs)
            if self._source is not None:
                self._source.set_exception(*args, **kwargs)
                self._closer.close()

    return PulledStream


def played_response(answer: Answer, method: str, address: str) -> Any:
    aiohttp, pieces = sys.modules["aiohttp"], iter(answer.pieces)
    multidict, url = sys.modules["multidict"], sys.modules["yarl"].URL(address)

    async def pull() -> bytes:
        return next(pieces, b"")

    # The constructor's required keywords differ from one release to the next.
    given = dict.fromkeys(list(inspect.signature(aiohttp.ClientResponse).parameters)[2:])
    given.update(request_info=aiohttp.RequestInfo(url, method, {}, url), traces=[], loop=asyncio.get_running_loop())
    given.update({"stream_writer": SimpleNamespace(output_size=0)} if "stream_writer" in given else {})
    response = aiohttp.ClientResponse(method, url, **given)
    response.status, response.version = answer.status, aiohttp.HttpVersion11
    response.reason = answer.reason
    response._headers = multidict.CIMultiDictProxy(multidict.CIMultiDict(answer.headers))
    response._raw_headers = tuple((name.encode(), value.encode()) for name, value in answer.headers.items())
    response.content = _pulled_stream_class()(pull)
    return response
