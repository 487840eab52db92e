"""An exchange whose stream the SDK may decode. Its events then come already parsed, which saves decoding them twice."""

import enum
import itertools
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

from eventbus import LlmModel
from eventbus._formats.reply import Reply
from eventbus._wire.exchange import Exchange
from eventbus._wire.taps.httpx_body import WatchedBody

# The SDK's classes must keep their hooks while any of these is open.
open_exchanges: "weakref.WeakSet[SdkExchange]" = weakref.WeakSet()


class Decoding(enum.Enum):
    #: The application reads the bytes itself, or the reply is whole.
    BY_US = enum.auto()
    #: The SDK's `Stream` decodes the body, and now waits for its consumer.
    SDK_WAITING = enum.auto()
    #: That `Stream` is at work. It closes the response before it raises, and its error is the real outcome.
    SDK_RUNNING = enum.auto()


class SdkExchange(Exchange):
    decoding = Decoding.BY_US
    #: The body's last bytes, once it has run out. The SDK keeps `[DONE]` to itself, but stops reading there.
    _tail: bytes | None = None

    def __init__(self, block: Any, model: LlmModel, reply: Reply) -> None:
        super().__init__(block, model, reply)
        open_exchanges.add(self)

    @property
    def needs_the_tail(self) -> bool:
        return self._reply.has_done_marker

    def ran_out(self, tail: bytes) -> None:
        self._tail = tail

    def closed(self) -> None:
        if self.decoding is not Decoding.SDK_RUNNING:
            super().closed()

    def end(self, error: BaseException | None = None) -> None:
        open_exchanges.discard(self)
        super().end(error)

    def _items_ended(self) -> None:
        # Old releases of the SDK read on to the body's end after `[DONE]`.
        saw_done = self.needs_the_tail and (self._tail is None or self._tail.rstrip().endswith(b"[DONE]"))
        self.end_of_data(may_be_cut_off=not saw_done)

    def watch(self, items: Any) -> Iterator[object]:
        """The generator behind a `Stream`. The span ends with the very exception that the caller gets."""
        waiting, running = Decoding.SDK_WAITING, Decoding.SDK_RUNNING
        self.decoding = running
        try:
            for item in items:
                self.decoding = waiting
                yield item
                self.decoding = running
        except BaseException as error:
            self.end(error)
            raise
        finally:
            items.close()
        self._items_ended()

    async def watch_async(self, items: AsyncGenerator[object, Any]) -> AsyncIterator[object]:
        waiting, running = Decoding.SDK_WAITING, Decoding.SDK_RUNNING
        self.decoding = running
        try:
            async for item in items:
                self.decoding = waiting
                yield item
                self.decoding = running
        except BaseException as error:
            self.end(error)
            raise
        finally:
            await items.aclose()
        self._items_ended()


class SdkBody(WatchedBody):
    """While the SDK decodes the body, only its last bytes are of interest."""

    _exchange: SdkExchange

    def __init__(self, response: Any, exchange: SdkExchange) -> None:
        super().__init__(response, exchange)
        self._last_pieces: deque[bytes] = deque(maxlen=16)

    @property
    def _is_ours(self) -> bool:
        return self._exchange.decoding is Decoding.BY_US

    def _feed(self, content: bytes | None) -> None:
        super()._feed(content) if self._is_ours else self._last_pieces.append(content or b"")

    def _exhausted(self) -> None:
        super()._exhausted() if self._is_ours else self._exchange.ran_out(b"".join(self._last_pieces))

    def _failed(self, error: BaseException) -> None:
        if self._is_ours:
            super()._failed(error)

    def __iter__(self) -> Iterator[bytes]:
        if self._is_ours:
            return super().__iter__()
        # This calls `_exhausted` at the end, and runs no Python code for each piece.
        return itertools.chain(itertools.filterfalse(self._last_pieces.append, self._body), iter(self._exhausted, None))

    def __aiter__(self) -> AsyncIterator[bytes]:
        return super().__aiter__() if self._is_ours or self._exchange.needs_the_tail else aiter(self._body)
