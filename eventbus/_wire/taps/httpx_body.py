"""Watches the body of an httpx response go by, and its closing."""

import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from eventbus._wire.exchange import Exchange


class WatchedBody:
    """Takes the place of `response.stream`, and passes every byte and error through."""

    _is_started = False

    def __init__(self, response: Any, exchange: Any) -> None:
        self._body = response.stream
        self._exchange = exchange
        encoding = response.headers.get("content-encoding")
        # A response of the same kind lends its decoder, so whatever the client can decompress, this can.
        twin = type(response)(200, headers={"content-encoding": encoding}, stream=self._body) if encoding else None
        self._decoder = twin and twin._get_content_decoder()

    @property
    def elapsed(self) -> object:
        """`response.elapsed` looks here."""
        return getattr(self._body, "elapsed", None)

    def _decode(self, decoder: Any, content: bytes | None) -> bytes:
        decoded = decoder.flush() if content is None else decoder.decode(content)
        return decoded if isinstance(decoded, bytes) else b"".join(decoded)  # httpx2 yields it in pieces

    def _feed(self, content: bytes | None) -> None:
        """None is the body's end."""
        if self._decoder is not None:
            content = self._exchange.attempt(self._decode, self._decoder, content)
        if content:
            self._exchange.feed(content)

    def _exhausted(self) -> None:
        self._feed(None)
        self._exchange.end_of_body()

    def _failed(self, error: BaseException) -> None:
        self._exchange.end(error)

    def __iter__(self) -> Iterator[bytes]:
        try:
            for content in self._body:
                self._feed(content)
                yield content
            self._exhausted()
        except BaseException as error:
            self._failed(error)
            raise

    def __aiter__(self) -> AsyncIterator[bytes]:
        # After `[DONE]` an SDK iterates again, only to free the connection.
        was_started, self._is_started = self._is_started, True
        contents: AsyncIterator[bytes] = aiter(self._body)
        return contents if was_started else self._watch_async(contents)

    async def _watch_async(self, contents: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            async for content in contents:
                self._feed(content)
                yield content
            self._exhausted()
        except BaseException as error:
            self._failed(error)
            raise
        finally:
            if aclose := getattr(contents, "aclose", None):
                await aclose()

    def close(self) -> None:
        try:
            self._body.close()
        finally:
            self._exchange.closed()

    async def aclose(self) -> None:
        try:
            await self._body.aclose()
        finally:
            self._exchange.closed()

    def __del__(self) -> None:
        if hasattr(self, "_decoder"):
            self._exchange.end(GeneratorExit())


class Pieces:
    """A body that no server sent."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = iter(pieces)

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces:
            yield piece


def _as_body(kind: type, like: type) -> Any:
    """httpx and httpx2 each check that a body derives from their own sync or async base class."""
    bases = [cls for cls in like.__mro__ if cls.__name__ in ("SyncByteStream", "AsyncByteStream")]
    return type(kind.__name__, (kind, *bases), {})


as_body: Callable[[type, type], Any] = functools.cache(_as_body)


def watch_body(response: Any, exchange: Exchange, watcher: type[WatchedBody] = WatchedBody) -> None:
    """A response that a mock has made from its content is read already, and ends the exchange at once."""
    if hasattr(response, "_content"):
        exchange.feed(bytes(response.content))
        exchange.end_of_body()
    else:
        body_class: type = type(response.stream)
        response.stream = as_body(watcher, body_class)(response, exchange)
