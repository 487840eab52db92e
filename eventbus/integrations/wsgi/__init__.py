"""WSGI middleware that gives each request a block of listeners and a root span of its own."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import eventbus
from eventbus import Listener
from eventbus._core.listener import as_listeners, is_async, listener_name
from eventbus.integrations._web.middleware import REFUSAL, HttpResponseEvent, Middleware, default_span_name
from eventbus.integrations.wsgi._exchange import Exchange

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

_Value = TypeVar("_Value")
_PerRequest: TypeAlias = _Value | Callable[[WSGIEnvironment], _Value]


def _as_plain_listeners(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    checked = as_listeners(listeners)
    for listener in filter(is_async, checked):
        raise TypeError(f"the listener {listener_name(listener)} is async, and WSGI has no event loop to run it")
    return checked


class EventBusMiddleware(Middleware):
    """Runs each request, with its streamed body, in a clean block of `listeners`, under a root span.

    The arguments are those of `eventbus.integrations.asgi.EventBusMiddleware`. Their functions take the WSGI environ,
    and cannot be async.
    """

    _request_noun = "WSGI environ"
    _checks = Middleware._checks | {"listeners": _as_plain_listeners}

    def __init__(
        self,
        app: WSGIApplication,
        listeners: _PerRequest[Iterable[Listener]],
        *,
        span_name: Callable[[WSGIEnvironment], str] | None = None,
        trust_traceparent: bool = True,
        tags: _PerRequest[Iterable[str] | None] = None,
        metadata: _PerRequest[Mapping[str, Any] | None] = None,
        on_listeners_error: Literal["serve", "refuse"] = "serve",
    ) -> None:
        super().__init__(listeners, span_name, trust_traceparent, tags, metadata, on_listeners_error)
        self.app = app
        for argument, function, _ in self._functions:
            if inspect.iscoroutinefunction(function):
                raise TypeError(f"the {argument} function is async, and WSGI has no event loop to run it")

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
        if self._trust_traceparent and (header := environ.get("HTTP_TRACEPARENT")) and "," not in header:
            options["traceparent"] = header
        listeners = options.pop("listeners", None)
        name = options.pop("span_name", None) or default_span_name(environ.get("REQUEST_METHOD"))
        return Exchange(self, listeners, eventbus.span(name, **options)).serve(self.app, environ, start_response)
