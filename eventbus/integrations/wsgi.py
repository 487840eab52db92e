"""WSGI middleware that gives each request a block of listeners and a root span of its own."""

import contextlib
import inspect
import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from eventbus import Listener
from eventbus._core.binding import enter
from eventbus._core.listener import as_listeners, is_async, listener_name
from eventbus._core.scope import NO_SCOPE, scope_var
from eventbus._core.span import OWN_RUN, frame_var, seat_var
from eventbus.integrations._web import REFUSAL, UNKNOWN_PREFIX, HttpResponseEvent, Middleware, RequestWatch

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

_FILES = (io.BufferedReader, io.BufferedRandom, io.FileIO)
_DJANGO_HANDLER = "django.core.handlers.wsgi"


def _as_plain_listeners(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    checked = as_listeners(listeners)
    for listener in filter(is_async, checked):
        raise TypeError(f"the listener {listener_name(listener)} is async, and WSGI has no event loop to run it")
    return checked


class EventBusMiddleware(Middleware[WSGIApplication]):
    """Runs each request, with its streamed body, in a clean block of `listeners`, under a root span.

    The arguments are those of `eventbus.integrations.asgi.EventBusMiddleware`. Their functions take the WSGI environ,
    and cannot be async.
    """

    _checks = Middleware._checks | {"listeners": _as_plain_listeners}
    _can_await = False

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        options = self._values.copy()
        for argument, function, check in self._functions:
            try:
                options[argument] = check(function(environ))
            except Exception as error:
                if self._refuses_after(argument, error):
                    headers = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(REFUSAL)))]
                    start_response("500 Internal Server Error", headers)
                    return [REFUSAL]
        # A server joins repeated headers with commas, and two of them are as malformed as one bad one.
        if (header := environ.get("HTTP_TRACEPARENT")) and "," not in header:
            names = (key.removeprefix("HTTP_").replace("_", "-") for key in environ if key.startswith("HTTP_"))
            if self._trusts(environ.get("REMOTE_ADDR"), names):
                options["traceparent"] = header
        watch = RequestWatch(self, options, environ.get("REQUEST_METHOD"))
        return _WatchedBody(watch).serve(self.app, environ, start_response)


class _WatchedBody:
    """Stands for the application's body, and notes in the root span how the response went."""

    # A server answers 500 for an application that gives no status.
    _status = 500
    _route: str | None = None
    _headers: Iterable[tuple[str, str]] = ()
    _chunks: Iterator[bytes] | None = None
    _error: BaseException | None = None
    _bytes_given = 0
    _is_open = _has_responded = _is_exhausted = False

    def __init__(self, watch: RequestWatch) -> None:
        self._watch, self._block, self._root, self._place = watch, watch.block(), watch.root, _Place()

    def serve(self, app: WSGIApplication, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        with self._place:
            self._block.__enter__()
            try:
                self._root.__enter__()
            except BaseException:
                self._block.__exit__()
                raise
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
            if route := self._watch.read_route(_route_of, environ):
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
            self._watch.record_response(self._status, self._route)

    def _end(self, error: BaseException | None, client_left: bool = False) -> None:
        self._error = None
        try:
            if error and not self._has_responded:
                self._status = 500
            self._note_response()
            if client_left:
                self._root.set_outcome("cancelled")
                for seconds in self._watch.pauses_until_spans_end():
                    time.sleep(seconds)
        finally:
            with contextlib.ExitStack() as stack:
                stack.push(self._block)
                self._root.end(error)


class _Place:
    """A `with` block that can be entered again, and begins with no listeners and no span.

    Only our own variables are swapped. In a copy of the context, the application would lose what it keeps in its own
    from one request to the next, as Django does its connections to caches.
    """

    _other: tuple[Any, Any, Any] = NO_SCOPE, OWN_RUN, None

    def _swap(self, *exception: object) -> None:
        other, self._other = self._other, (scope_var.get(), frame_var.get(), seat_var.get())
        enter(*other)

    __enter__ = __exit__ = _swap


def _route_of(environ: WSGIEnvironment) -> str | None:
    """The pattern that matched. Call this from `start_response`: Flask and Django drop their request as they return."""
    if rule := getattr(environ.get("werkzeug.request"), "url_rule", None):
        return str(rule.rule)
    if _DJANGO_HANDLER not in sys.modules:
        return None
    # Django leaves nothing in the environ, but its handler is among the callers.
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != _DJANGO_HANDLER:
        frame = frame.f_back
    match = getattr(frame.f_locals.get("request"), "resolver_match", None) if frame else None
    return "/" + match.route.removeprefix("^").removesuffix("$") if match else None
