"""One request, from the call of the application until the server closes the body."""

import io
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import eventbus
from eventbus import Listener, SpanBlock
from eventbus._core.delivery import record_quietly, run_in
from eventbus.integrations._web.middleware import UNKNOWN_PREFIX, HttpResponseEvent, Middleware
from eventbus.integrations._web.watch import RequestWatch
from eventbus.integrations.wsgi._place import Place
from eventbus.integrations.wsgi._routes import route_of

_FILES = (io.BufferedReader, io.BufferedRandom, io.FileIO)


class Exchange:
    """Stands for the application's body, and notes in the root span how the response went."""

    # A server answers 500 for an application that gives no status.
    _status = 500
    _route: str | None = None
    _headers: Iterable[tuple[str, str]] = ()
    _chunks: Iterator[bytes] | None = None
    _error: BaseException | None = None
    _bytes_given = 0
    _is_open = _has_responded = _is_exhausted = False

    def __init__(self, middleware: Middleware, listeners: Iterable[Listener] | None, root: SpanBlock) -> None:
        self._middleware, self._root, self._place, self._watch = middleware, root, Place(), RequestWatch()
        self._block = eventbus.register_event_listeners([*listeners, self._watch] if listeners else [])

    def serve(self, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        with self._place:
            self._block.__enter__()
            try:
                self._root.__enter__()
            except BaseException:
                self._block.__exit__()
                raise
            self._watch.open_span_ids.discard(self._root.span.span_id)
            try:
                self._body = body = app(environ, self._noting_status(environ, start_response))
            except BaseException as error:
                self._end(error)
                raise
            # Neither runs any more of the application, and a server looks at its type to send it faster.
            if type(body) in (list, tuple) or isinstance(getattr(body, "filelike", None), _FILES):
                self._end(None)
                return body
        self._is_open = True
        return self

    def _noting_status(self, environ: WSGIEnvironment, start_response: StartResponse) -> Callable[..., Any]:
        script_name, path = environ.get("SCRIPT_NAME"), environ.get("PATH_INFO")

        def start(status: str, headers: list[tuple[str, str]], *rest: Any, **options: Any) -> Any:
            write = start_response(status, headers, *rest, **options)
            if isinstance(status, str) and status[:3].isdecimal():
                self._status, self._headers = int(status[:3]), headers
            if route := self._middleware._read_route(route_of, environ):
                is_mounted = environ.get("SCRIPT_NAME") != script_name and environ.get("PATH_INFO") != path
                self._route = UNKNOWN_PREFIX + route if is_mounted else route

            def write_body(chunk: bytes) -> object:
                self._note_response()
                return write(chunk)

            return write_body

        return start

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        with self._place:
            try:
                if self._chunks is None:
                    self._chunks = iter(self._body)
                if chunk := next(self._chunks):
                    self._note_response()
                    self._bytes_given += len(chunk)
                return chunk
            except StopIteration:
                self._is_exhausted = True
                raise
            except BaseException as error:
                self._error = error
                raise

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        # A server tells of a client that has left only by closing the body early.
        client_left = not (self._is_exhausted or self._error or self._has_given_its_length())
        with self._place:
            try:
                if hasattr(self._body, "close"):
                    self._body.close()
            except BaseException as error:
                self._error = self._error or error
                raise
            finally:
                self._end(self._error, client_left)

    def __del__(self) -> None:
        """Test clients, and some middlewares further out, never close a body."""
        if self._is_open:
            self._watch.open_span_ids.clear()  # a finalizer must not wait
            Context().run(self.close)

    def _has_given_its_length(self) -> bool:
        given = str(self._bytes_given)
        return any(name.lower() == "content-length" and value == given for name, value in self._headers)

    def _note_response(self) -> None:
        """Until the first byte of the body, an application may replace its status, or fail."""
        if not self._has_responded:
            self._has_responded = True
            response = HttpResponseEvent(span=self._root.span, status_code=self._status, route=self._route)
            run_in(self._root._scope, record_quietly, response)

    def _end(self, error: BaseException | None, client_left: bool = False) -> None:
        self._error = None
        try:
            if error and not self._has_responded:
                self._status = 500
            self._note_response()
            if client_left:
                self._root.set_outcome("cancelled")
                for seconds in self._watch.pauses_until_spans_end(self._middleware):
                    time.sleep(seconds)
            elif self._status >= 500:
                self._root.set_outcome("error")
        finally:
            try:
                self._root.end(error)
            finally:
                self._block.__exit__()
