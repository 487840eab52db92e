"""Watches a response's body go by, for callers that read the bytes themselves, and for its closing."""

import functools
import itertools
import re
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from eventbus.integrations._sdk.exchange import Exchange

_LINE_END = re.compile(rb"\r\n|\r|\n")


class BodyReader:
    """Turns a body's bytes, split anywhere, into server-sent events, one document, or just a size."""

    def __init__(self, exchange: Exchange, content_type: str, *, is_stream: bool) -> None:
        self._exchange = exchange
        self._content_type = content_type
        self._is_stream = is_stream or (exchange.is_opaque and "text/event-stream" in content_type)
        self._is_opaque = exchange.is_opaque and not self._is_stream
        self._size = 0
        self._pending: list[bytes] = []
        self._data: list[bytes] = []
        self._after_carriage_return = False

    def feed(self, content: bytes) -> None:
        if self._is_opaque:
            self._size += len(content)
        elif not self._is_stream:
            self._pending.append(content)
        elif content:
            is_split_line_end = self._after_carriage_return and content.startswith(b"\n")
            self._after_carriage_return = content.endswith(b"\r")
            self._feed_lines(content[1:] if is_split_line_end else content)

    def _feed_lines(self, content: bytes) -> None:
        *lines, rest = _LINE_END.split(content) if b"\r" in content else content.split(b"\n")
        if lines and self._pending:
            lines[0] = b"".join((*self._pending, lines[0]))
            self._pending.clear()
        if rest:
            self._pending.append(rest)
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:])
            elif not line and self._data:
                data, self._data = b"\n".join(self._data).strip(), []
                if data:
                    self._exchange.read_event_text(data)

    def finish(self) -> None:
        """As the standard says, an event that no blank line has ended is left out."""
        if self._is_opaque:
            self._exchange.read_size(self._size)
        elif not self._is_stream:
            self._exchange.read_body(b"".join(self._pending))
        elif "vnd.amazon.eventstream" in self._content_type:
            self._exchange.give_up(ValueError("only the SDK can decode Bedrock's frames"))
        self._exchange.may_be_cut_off = True


class _WatchedBody:
    """Takes the place of `response.stream`, and passes every byte and error through."""

    _is_started = False

    def __init__(self, response: Any, exchange: Exchange, reader: BodyReader) -> None:
        self._body = response.stream
        self._exchange = exchange
        self._reader = reader
        self._last_pieces: deque[bytes] = deque(maxlen=16)
        encoding = response.headers.get("content-encoding")
        # A response of the same kind lends its decoder, so whatever the client can decompress, this can.
        twin = type(response)(200, headers={"content-encoding": encoding}, stream=self._body) if encoding else None
        self._decoder = twin and twin._get_content_decoder()

    @property
    def elapsed(self) -> object:
        """`response.elapsed` looks here."""
        return getattr(self._body, "elapsed", None)

    def _decode(self, content: bytes | None) -> bytes:
        if self._decoder is None:
            return content or b""
        decoded = self._decoder.flush() if content is None else self._decoder.decode(content)
        return decoded if isinstance(decoded, bytes) else b"".join(decoded)  # httpx2 yields it in pieces

    def _feed(self, content: bytes | None) -> None:
        self._reader.feed(self._exchange.attempt(self._decode, content) or b"")

    def _exhausted(self) -> None:
        # Old releases of the SDK read on to the end after `[DONE]`.
        self._exchange.may_be_cut_off = not b"".join(self._last_pieces).rstrip().endswith(b"[DONE]")
        if not self._exchange.is_parsed_by_sdk:
            self._feed(None)
            self._reader.finish()
            self._exchange.end_of_data()

    def _failed(self, error: BaseException) -> None:
        if not self._exchange.is_parsed_by_sdk:
            self._exchange.end(error)

    def __iter__(self) -> Iterator[bytes]:
        if self._exchange.is_parsed_by_sdk:
            # Calls `_exhausted` at the end, and runs no Python code for each piece.
            pieces = itertools.filterfalse(self._last_pieces.append, self._body)
            return itertools.chain(pieces, iter(self._exhausted, None))
        return self._watch()

    def _watch(self) -> Iterator[bytes]:
        try:
            for content in self._body:
                self._feed(content)
                yield content
            self._exhausted()
        except BaseException as error:
            self._failed(error)
            raise

    def __aiter__(self) -> AsyncIterator[bytes]:
        # After `[DONE]` the SDK iterates again, only to free the connection.
        was_started, self._is_started = self._is_started, True
        contents: AsyncIterator[bytes] = aiter(self._body)
        if was_started or (self._exchange.is_parsed_by_sdk and self._exchange.may_be_cut_off):
            return contents
        return self._watch_async(contents)

    async def _watch_async(self, contents: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        reads_bytes = not self._exchange.is_parsed_by_sdk
        try:
            async for content in contents:
                if reads_bytes:
                    self._feed(content)
                else:
                    self._last_pieces.append(content)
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


@functools.cache
def _watched_class(body_class: type) -> Any:
    """httpx and httpx2 each check that a body derives from their own sync or async base class."""
    bases = [cls for cls in body_class.__mro__ if cls.__name__ in ("SyncByteStream", "AsyncByteStream")]
    return type("WatchedBody", (_WatchedBody, *bases), {})


def watch_body(response: Any, exchange: Exchange, reader: BodyReader) -> None:
    body_class: type = type(response.stream)
    response.stream = _watched_class(body_class)(response, exchange, reader)
