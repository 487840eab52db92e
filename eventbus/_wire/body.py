"""A reply's body on its way to the application: the one loop that feeds it to its exchange, ends, fails and closes."""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from typing import Any, Self

from eventbus import RunStopped
from eventbus._formats.values import json_object
from eventbus._wire.exchange import Closer, Exchange

_EVENT = re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)", re.DOTALL)
_LONGEST_EXTRA = 2**14
_MAY_BE_EXTRA = re.compile(rb'"choices"\s*:\s*(?:\[\s*\]|null)|^(?!.*"choices")', re.DOTALL)


@AsyncGenerator.register  # httpx2 closes a body's iterator only if it is one
class Watched:
    """Iterates over a body's pieces, plain or async, and passes every byte and error through.

    It leaves out only the usage chunk that we asked for, and delays only what the exchange holds back for a guard.
    It is no async generator: asyncio would close that and the client's own at once, and log an error.
    """

    _is_over = False
    _iterator: AsyncIterator[bytes] | None = None
    #: An error of the connection, which waits until the bytes that were held before it have been passed on.
    _failure: BaseException | None = None

    def __init__(self, pieces: Any, exchange: Exchange, decode: Callable[[bytes | None], bytes] | None = None) -> None:
        """`decode` decompresses a piece, and is given None at the end."""
        self._pieces, self._exchange, self._decode = pieces, exchange, decode
        self._closer, self._hider = Closer(exchange), UsageHider() if exchange.hides_usage else None
        #: Whether each piece can go on as soon as it is fed. Nearly all do, so they have a shorter way.
        self._is_plain = not (decode or exchange.may_hold)
        self._held: list[bytes] = []

    def __iter__(self) -> Iterator[bytes]:
        pieces, exchange = iter(() if self._is_plain else self._pieces), self._exchange
        try:
            while not self._is_over:
                try:
                    if self._is_plain:
                        fed = map(exchange.feed, self._pieces)
                        yield from filter(None, map(self._hider.feed, fed)) if self._hider else fed
                    passed = self._take(next(pieces, None))
                except GeneratorExit:
                    raise
                except BaseException as error:
                    passed = self._fail(error)
                if self._held and not exchange.is_reading:
                    exchange.judge()
                    passed = self._release()
                if passed:
                    yield passed
            self._raise_failure()
        finally:
            self._closer.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        iterator = self._iterator = self._iterator or aiter(self._pieces)
        while not self._is_over:
            try:
                try:
                    piece = await iterator.__anext__()  # `anext` with a default is slow enough to show
                except StopAsyncIteration:
                    piece = None
                if piece and self._is_plain:
                    passed = self._exchange.feed(piece)
                    passed = self._hider.feed(passed) if self._hider else passed
                else:
                    passed = self._take(piece)
            except BaseException as error:
                passed = self._fail(error)
            if self._held and not self._exchange.is_reading:
                await self._exchange.judge_async()
                passed = self._release()
            if passed:
                return passed
        self._raise_failure()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        self._closer.close()
        if aclose := getattr(self._iterator, "aclose", None):
            await aclose()

    def __del__(self) -> None:
        self._closer.close()

    def _take(self, piece: bytes | None) -> bytes:
        """Return what may be passed on now. None is the body's end."""
        exchange = self._exchange
        if decoded := exchange.attempt(self._decode, piece) if self._decode else piece:
            exchange.feed(decoded)
        if piece is None:
            self._is_over = True
            exchange.end_of_body()
        passed = self._hider.feed(piece) if self._hider else piece or b""
        if self._held or exchange.must_hold():
            self._held.append(passed)
            return b""
        return passed

    def _fail(self, error: BaseException) -> bytes:
        self._is_over = True
        self._exchange.end(error)
        if not (self._held and isinstance(error, Exception)) or isinstance(error, RunStopped):
            raise error
        self._failure = error
        return b""

    def _release(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


def read_whole(content: bytes, exchange: Exchange) -> bytes:
    """For a body that its client has read already. Returns what the application is to get."""
    exchange.feed(content)
    exchange.end_of_body()
    if not exchange.hides_usage:
        return content
    hider = UsageHider()
    return hider.feed(content) + hider.feed(None)


class Pieces:
    """A body that no server sent."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces = iter(pieces)

    def __iter__(self) -> Iterator[bytes]:
        return self._pieces

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self._pieces:
            yield piece


class UsageHider:
    """Passes on a stream's bytes, an event at a time, without the event that has usage and no choices."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, content: bytes | None) -> bytes:
        """None is the body's end."""
        if content is None:
            rest, self._rest = self._rest, b""
            return rest
        if not self._rest and content[-2:] == b"\n\n" and not content.partition(b'_tokens"')[1]:  # most pieces
            return content
        pending, events, position = self._rest + content, [], 0
        while event := _EVENT.match(pending, position):
            events.append(event[0])
            position = event.end()
        self._rest = pending[position:]
        if len(self._rest) > _LONGEST_EXTRA:  # what stays behind may be the start of that event's end
            events.append(self._rest[:-3])
            self._rest = self._rest[-3:]
        return b"".join(event for event in events if not _is_extra(event))


def _is_extra(event: bytes) -> bool:
    if b'"usage"' not in event or not _MAY_BE_EXTRA.search(event):
        return False
    chunk = json_object(event.partition(b"data:")[2]) or {}
    return bool(chunk.get("usage")) and not (chunk.get("choices") or chunk.get("error"))
