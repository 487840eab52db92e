"""The tap on requests, and the urllib3 responses that it and botocore hand to the application."""

import contextlib
import functools
import io
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from eventbus._support.patches import Function, Patches, through
from eventbus._wire.answers import Answer
from eventbus._wire.body import Watched, read_whole
from eventbus._wire.exchange import Closer, Exchange
from eventbus._wire.sending import Sending, headers_for, intercept_url, sending_here


def install(requests: Any, patches: Patches) -> None:
    patches.wrap(requests.Session, "send", through(_sending, requests))
    patches.wrap(requests.adapters.Retry, "increment", through(_retrying))


def _sending(requests: Any, send: Function, /, session: Any, request: Any, **options: Any) -> Any:
    method, url = str(request.method), str(request.url)
    if (sending := intercept_url("requests", method, url, lambda: getattr(request, "body", None))) is None:
        return send(session, request, **options)
    with sending.start(request.headers):
        if sending.answer:
            response = requests.adapters.HTTPAdapter().build_response(request, played_raw(sending.answer))
            response = requests.hooks.dispatch_hook("response", request.hooks, response, **options)
            if not options.get("stream", session.stream):
                response.content  # noqa: B018  (reads the body, as `send` would)
        else:
            sending.next_try()
            response = send(session, _as_sent(sending, request), **options)
        return _watched(sending, response)


def _as_sent(sending: Sending, request: Any) -> Any:
    if sending.body:
        request = request.copy()
        request.body = sending.body
        request.headers.update(headers_for(sending.body))
    return request


def _watched(sending: Sending, response: Any) -> Any:
    if exchange := sending.answered(response.status_code, response.headers):
        if response._content is False:  # the application will read it
            response.raw = watched_raw(response.raw, exchange, response.status_code, response.headers)
        else:
            response._content = read_whole(response._content or b"", exchange)
    return response


def _retrying(increment: Function, /, retry: Any, *args: Any, **kwargs: Any) -> Any:
    """urllib3 retries below the tap if an adapter has `max_retries`. It raises here when it will not try again."""
    renewed = increment(retry, *args, **kwargs)
    if sending := sending_here("requests"):
        sending.tried(kwargs.get("error"), getattr(kwargs.get("response"), "status", None))
        sending.next_try()
    return renewed


def watched_raw(raw: Any, exchange: Exchange, status: int, headers: Any) -> Any:
    """What takes the place of a urllib3 response. A custom adapter's may be any file."""
    if not exchange.changes_body:
        return _WatchedRaw(raw, exchange, headers.get("content-encoding"))
    is_urllib3s = hasattr(raw, "stream")
    pieces = raw.stream(2**16, decode_content=True) if is_urllib3s else iter(functools.partial(raw.read, 2**16), b"")
    as_read = {name: value for name, value in headers.items() if name.lower() != "content-encoding"}
    changed = _response(_Pieces(iter(Watched(pieces, exchange)), raw, Closer(exchange)), status, as_read)
    changed._original_response = getattr(raw, "_original_response", None)  # requests finds the cookies there
    return changed


class _WatchedRaw(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Shows the exchange whatever the application reads, by whichever method."""

    def __init__(self, raw: Any, exchange: Exchange, encoding: str | None) -> None:
        super().__init__(raw)
        self._self_exchange, self._self_closer = exchange, Closer(exchange)
        self._self_is_encoded = encoding not in (None, "", "identity")

    def __getattr__(self, name: str) -> Any:
        if name in ("data", "json") and (own := getattr(type(self.__wrapped__), name, None)):
            return own.__get__(self)  # these call `read`, which must be ours
        found = getattr(self.__wrapped__, name)
        if name in ("read", "read1", "readline"):
            return functools.partial(self._read, name, found)
        return functools.partial(self._generate, found) if name in ("stream", "read_chunked") else found

    def _feed(self, content: bytes, is_decoded: bool | None) -> None:
        if self._self_is_encoded and is_decoded is None:
            is_decoded = getattr(self.__wrapped__, "decode_content", False)
        if self._self_is_encoded and not is_decoded:
            self._self_exchange.feed_compressed(content)
        else:
            self._self_exchange.feed(content)

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            if getattr(self.__wrapped__, "closed", True):  # otherwise the application may go on with another iterator
                self._self_closer.close()
            raise
        except BaseException as error:
            self._self_exchange.end(error)
            raise

    def _read(self, name: str, read: Any, *args: Any, **kwargs: Any) -> Any:
        size = args[0] if args else kwargs.get("amt")
        with self._ending_on_error():
            content = read(*args, **kwargs)
            self._feed(content or b"", args[1] if len(args) > 1 else kwargs.get("decode_content"))
            if (not content and size != 0) or (name == "read" and (size is None or size < 0)):
                self._self_exchange.end_of_body()
        return content

    def _generate(self, generate: Any, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        is_decoded = args[1] if len(args) > 1 else kwargs.get("decode_content")
        with self._ending_on_error():
            for content in generate(*args, **kwargs):
                self._feed(content, is_decoded)
                yield content
            self._self_exchange.end_of_body()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        is_urllib3s = hasattr(self.__wrapped__, "stream")
        return self._generate(lambda **options: iter(self.__wrapped__), decode_content=is_urllib3s)

    def __next__(self) -> bytes:
        if line := self.readline():
            return bytes(line)
        raise StopIteration

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        with contextlib.closing(self._self_closer):
            self.__wrapped__.close()

    def __del__(self) -> None:
        self._self_closer.close()


class _Pieces(io.RawIOBase):
    """A file whose every read gives at most one piece, as a socket's would."""

    def __init__(self, pieces: Iterator[bytes], source: Any = None, closer: Closer | None = None) -> None:
        self._pieces, self._rest, self._source, self._closer = filter(None, pieces), b"", source, closer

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
        if self._closer:
            self._source.close()
            self._closer.close()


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
