"""Watches an aiohttp response's body go by, and makes responses that no server sent."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from eventbus._wire.answers import Answer
from eventbus._wire.exchange import Exchange
from eventbus._wire.usage_chunk import UsageHider

_READERS = ("read", "readany", "readchunk", "readexactly", "readline", "readuntil")
# These only make an iterator over one of the methods above, so the stream's own class lends them.
_ITERATORS = ("iter_any", "iter_chunked", "iter_chunks")


class _WatchedStream:
    """Stands in for `response.content`."""

    def __init__(self, stream: Any, exchange: Exchange, *, is_compressed: bool) -> None:
        self._stream, self._exchange = stream, exchange
        self._take = exchange.feed_compressed if is_compressed else exchange.feed
        self._unread = 0

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._stream.__class__

    def __getattr__(self, name: str) -> Any:
        if name in _ITERATORS:
            return functools.partial(getattr(self.__class__, name), self)
        found = getattr(self._stream, name)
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
            self._exchange.end(error)
            raise
        return result

    def read_nowait(self, n: int = -1) -> Any:
        self._feed(content := self._stream.read_nowait(n))
        return content

    def unread_data(self, data: bytes) -> None:
        self._stream.unread_data(data)
        self._unread += len(data)

    def _feed(self, content: bytes) -> None:
        if self._unread:
            content, self._unread = content[self._unread :], max(self._unread - len(content), 0)
        self._take(content)
        if self._stream.at_eof():
            self._exchange.end_of_body()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """The response calls this when it is closed or released."""
        self._stream.set_exception(*args, **kwargs)
        self._exchange.closed()

    def __del__(self) -> None:
        self._exchange.closed()


def watch_response(response: Any, exchange: Exchange, *, is_decoded: bool) -> None:
    if response._body is not None:  # a `raise_for_status` function or a middleware has read it
        exchange.feed(response._body)
        exchange.end_of_body()
    else:
        is_compressed = not is_decoded and response.headers.get("content-encoding", "identity") != "identity"
        response.content = _WatchedStream(response.content, exchange, is_compressed=is_compressed)


@functools.cache
def _pulled_stream_class() -> Any:
    class PulledStream(sys.modules["aiohttp"].StreamReader):  # type: ignore[misc]
        """Asks `pull` for bytes whenever its reader would wait for the network. Empty bytes are the end."""

        def __init__(self, pull: Callable[[], Awaitable[bytes]], source: Any = None) -> None:
            # The protocol is only told when to pause, and nothing here comes unasked.
            idle = SimpleNamespace(_reading_paused=False, connected=True, pause_reading=_ignore, resume_reading=_ignore)
            super().__init__(idle, 2**30, loop=asyncio.get_running_loop())
            self._pull, self._source = pull, source

        async def _wait(self, func_name: str) -> None:
            self.feed_data(content) if (content := await self._pull()) else self.feed_eof()

        def set_exception(self, *args: Any, **kwargs: Any) -> None:
            super().set_exception(*args, **kwargs)
            if self._source is not None:
                self._source.set_exception(*args, **kwargs)

    return PulledStream


def _ignore(*args: object, **kwargs: object) -> None:
    pass


def without_usage(stream: Any) -> Any:
    hider = UsageHider()

    async def pull() -> bytes:
        while content := await stream.readany():
            if kept := hider.feed(content):
                return kept
        return hider.feed(b"")

    return _pulled_stream_class()(pull, stream)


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
