"""ASGI middleware that gives each request a block of listeners and a root span of its own."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

import attrs

import eventbus
from eventbus import Event, EventListener, Fanout, Listener, Public
from eventbus._support.log import Once, log_failure
from eventbus.integrations._request import RequestWatch
from eventbus.integrations._streamed_body import Body, close_body, find_body

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

_Scope = MutableMapping[str, Any]
_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_Factory = Callable[[_Scope], Iterable[Listener] | Awaitable[Iterable[Listener]]]

# A client can send any word as the method.
_METHODS = frozenset("CONNECT DELETE GET HEAD OPTIONS PATCH POST PUT QUERY TRACE".split())
# How frameworks tell an endpoint that its client has left. By name, so as to import none of them.
_DISCONNECTS = frozenset({"ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"})


@attrs.frozen(kw_only=True)
class HttpResponseEvent(Event):
    """A response began. `route` is the pattern that matched, such as "/users/{id}", if the framework tells."""

    status_code: Public[int]
    route: Public[str | None] = None


class EventBusMiddleware:
    """Runs each HTTP request and WebSocket in a clean block of `listeners(scope)`, under a root span.

    `listeners` may also be async, or a list that all requests share. The span is named "HTTP GET" and
    so on, or `span_name(scope)`. It continues the request's `traceparent` header if `trust_traceparent`.
    """

    def __init__(
        self,
        app: Callable[[_Scope, _Receive, _Send], Awaitable[None]],
        listeners: _Factory | Iterable[Listener],
        *,
        span_name: Callable[[_Scope], str] | None = None,
        trust_traceparent: bool = True,
    ) -> None:
        if isinstance(listeners, EventListener):
            raise TypeError("listeners is a list, or a function from the ASGI scope to a list; write [listener]")
        if not (span_name is None or callable(span_name)):
            raise TypeError(f"span_name is a function from the ASGI scope to a name, not {type(span_name).__name__}")
        self.app = app
        self._listeners = listeners if callable(listeners) else _checked(listeners)
        self._span_name = span_name or _default_name
        self._trust_traceparent = trust_traceparent
        self._is_first = Once()

    async def __call__(self, scope: _Scope, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        # A server's task may inherit the context of its start-up code, or of the connection's last request.
        await eventbus.detach(self._serve(scope, receive, send))

    async def _serve(self, scope: _Scope, receive: _Receive, send: _Send) -> None:
        listeners, watch = await self._listeners_for(scope), RequestWatch()
        async with eventbus.register_event_listeners([*listeners, watch] if listeners else []):
            traceparent = _traceparent(scope) if self._trust_traceparent else None
            with eventbus.span(self._name_for(scope), traceparent=traceparent) as root:
                watch.open_span_ids.discard(root.span.span_id)
                is_http = scope["type"] == "http"  # a WebSocket outlives its runs, so it does not end as they do
                exchange = _Exchange(scope, receive, send, root)
                try:
                    try:
                        await self.app(scope, exchange.receive, exchange.send)
                    finally:
                        if exchange.client_left:
                            await self._wind_down(exchange.body, watch)
                except Exception as error:
                    if exchange.client_left and (isinstance(error, OSError) or type(error).__name__ in _DISCONNECTS):
                        root.set_outcome("cancelled")
                        root.end(watch.absorbed if is_http else None)
                    raise
                if is_http:
                    root.end(watch.absorbed)

    async def _wind_down(self, body: Body | None, watch: RequestWatch) -> None:
        if body:
            await close_body(body)
        if unended := await watch.wait_for_spans():
            eventbus.report_dropped(self, unended, "spans were still open when it gave up on a client that had left")

    async def _listeners_for(self, scope: _Scope) -> tuple[Listener, ...]:
        if not callable(self._listeners):
            return self._listeners
        try:
            made = self._listeners(scope)
            return _checked(await made if inspect.isawaitable(made) else made)
        except Exception:
            self._log_once("listeners")
            eventbus.report_dropped(self, 1, "its listeners function failed, so a whole request went unheard")
            return ()

    def _name_for(self, scope: _Scope) -> str:
        try:
            return str(self._span_name(scope))
        except Exception:
            self._log_once("span_name")
            return _default_name(scope)

    def _log_once(self, argument: str) -> None:
        if self._is_first(argument):
            message = "EventBusMiddleware's %s function failed. Requests are served without it."
            log_failure(message, argument, error=sys.exception())


class _Exchange:
    """Passes messages through, and notes in the root span how the response went."""

    def __init__(self, scope: _Scope, receive: _Receive, send: _Send, root: eventbus.SpanBlock) -> None:
        self._scope, self._receive, self._send, self._root = scope, receive, send, root
        self._is_answered = False
        self._is_streaming = False
        self.client_left = False
        self.body: Body | None = None

    async def receive(self) -> _Message:
        message = await self._receive()
        if message["type"] in ("http.disconnect", "websocket.disconnect"):
            self._note_disconnect()
        return message

    async def send(self, message: _Message) -> None:
        if message["type"] == "http.response.start":
            self._note_status(message.get("status"))
        elif message["type"].startswith("http.response.") and not message.get("more_body"):
            self._is_answered = True
        elif message.get("more_body") and not self._is_streaming:
            self._is_streaming, self.body = True, find_body()
        try:
            await self._send(message)
        except OSError:
            self._is_answered = False
            self._note_disconnect()
            raise

    def _note_status(self, status: object) -> None:
        if isinstance(status, int):
            route = getattr(self._scope.get("route"), "path", None)
            if eventbus.has_listeners(HttpResponseEvent):
                self._root.record(HttpResponseEvent, status_code=int(status), route=route and str(route))
            if status >= 500:
                self._root.set_outcome("error")

    def _note_disconnect(self) -> None:
        # Servers also report a disconnect once the response is complete.
        if not self._is_answered:
            self.client_left = True
            if self._scope["type"] == "http":  # for a WebSocket, it is the usual way to end
                self._root.set_outcome("cancelled")


def _checked(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    return Fanout(listeners).listeners


def _default_name(scope: _Scope) -> str:
    """Without the path, which can hold a secret and has no bound on its values."""
    if scope["type"] == "websocket":
        return "WebSocket"
    return f"HTTP {scope['method']}" if scope.get("method") in _METHODS else "HTTP"


def _traceparent(scope: _Scope) -> str | None:
    values = [value for name, value in scope.get("headers", ()) if name.lower() == b"traceparent"]
    # Two of them are as malformed as one bad one.
    return values[0].decode("latin-1") if len(values) == 1 else None
