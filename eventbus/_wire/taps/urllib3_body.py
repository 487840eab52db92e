"""Watches a urllib3 response's body go by. requests and botocore both hand that object to the application."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any

from eventbus._wire.answers import Answer
from eventbus._wire.exchange import Exchange
from eventbus._wire.usage_chunk import UsageHider

# Each method that reads, and where `decode_content` is among its positional arguments.
_READERS = {"read": 1, "read1": 1, "readline": None}
_GENERATORS = ("stream", "read_chunked")


class WatchedRaw:
    """Stands in for the response, with only the methods that it has. A custom adapter's may be any file."""

    def __init__(self, raw: Any, exchange: Exchange, encoding: str | None) -> None:
        vars(self).update(_raw=raw, _exchange=exchange, _is_encoded=encoding not in (None, "", "identity"))

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._raw.__class__

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._raw, name)
        if name in _READERS:
            return functools.partial(self._read, name, found)
        return functools.partial(self._generate, found) if name in _GENERATORS else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._raw, name, value)

    def _feed(self, content: bytes, is_decoded: bool | None) -> None:
        if self._is_encoded and not (getattr(self._raw, "decode_content", False) if is_decoded is None else is_decoded):
            self._exchange.feed_compressed(content)
        else:
            self._exchange.feed(content)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            if getattr(self._raw, "closed", True):  # otherwise the application may go on with another iterator
                self._exchange.closed()
            raise
        except BaseException as error:
            self._exchange.end(error)
            raise

    def _read(self, name: str, read: Any, *args: Any, **kwargs: Any) -> Any:
        size = args[0] if args else kwargs.get("amt")
        with self._ending_on_error():
            content = read(*args, **kwargs)
            self._feed(content or b"", args[1] if len(args) > 1 else kwargs.get("decode_content"))
            if (not content and size != 0) or (name == "read" and (size is None or size < 0)):
                self._exchange.end_of_body()
        return content

    def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        is_decoded = args[1] if len(args) > 1 else kwargs.get("decode_content")
        with self._ending_on_error():
            feed = functools.partial(self._feed, is_decoded=is_decoded) if self._is_encoded else self._exchange.feed
            for content in generate(*args, **kwargs):
                feed(content)
                yield content
            self._exchange.end_of_body()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        return self._generate(lambda **options: iter(self._raw), decode_content=hasattr(self._raw, "stream"))

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        try:
            self._raw.close()
        finally:
            self._exchange.closed()

    def __del__(self) -> None:
        self._exchange.closed()


class _Pieces(io.RawIOBase):
    """A file whose every read gives at most one piece, as a socket's would."""

    def __init__(self, pieces: Iterator[bytes], source: Any = None) -> None:
        self._pieces, self._rest, self._source = filter(None, pieces), b"", source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._rest or next(self._pieces, b"")
        buffer[: min(len(piece), len(buffer))], self._rest = piece[: len(buffer)], piece[len(buffer) :]
        return len(piece) - len(self._rest)

    def read1(self, size: int = -1) -> bytes:
        return self.read(size if size > 0 else io.DEFAULT_BUFFER_SIZE) or b""

    def close(self) -> None:
        super().close()
        if self._source is not None:
            self._source.close()


def _response(body: _Pieces, status: int, headers: Any) -> Any:
    response = sys.modules["urllib3"].HTTPResponse(
        body, headers, status, preload_content=False, enforce_content_length=False
    )
    # urllib3 would gather pieces until it has as many bytes as were asked for, which would hold up a stream.
    response.stream = lambda amt=2**16, decode_content=None: iter(functools.partial(body.read1, amt or -1), b"")
    return response


def played_raw(answer: Answer) -> Any:
    response = _response(_Pieces(iter(answer.pieces)), answer.status, answer.headers)
    response.reason = answer.reason
    return response


def without_usage(raw: Any, status: int, headers: Any) -> Any:
    def pieces() -> Iterator[bytes]:
        hider = UsageHider()
        contents = raw.stream(2**16) if hasattr(raw, "stream") else iter(functools.partial(raw.read, 2**16), b"")
        yield from map(hider.feed, filter(None, contents))
        yield hider.feed(b"")

    return _response(_Pieces(pieces(), raw), status, dict(headers))
