"""ASGI middleware that gives each request a block of listeners and a root span of its own."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import eventbus
from eventbus import Listener, SpanBlock
from eventbus._core.delivery import record_quietly, run_in
from eventbus._core.event import trusted_event
from eventbus.integrations._web.middleware import HttpResponseEvent, Middleware, default_span_name
from eventbus.integrations._web.watch import RequestWatch
from eventbus.integrations.asgi._exchange import Exchange, Receive, Scope, Send, refuse
from eventbus.integrations.asgi._routes import route_of
from eventbus.integrations.asgi._streamed_body import Body, close_body

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

_Value = TypeVar("_Value")
_PerRequest: TypeAlias = _Value | Callable[[Scope], _Value | Awaitable[_Value]]

# How frameworks tell an endpoint that its client has left. By name, so as to import none of them.
_DISCONNECTS = frozenset({"ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"})


class EventBusMiddleware(Middleware):
    """Runs each HTTP request and WebSocket in a clean block of `listeners`, under a root span.

    `listeners`, `tags` and `metadata` are each a value, or a plain or async function of the ASGI scope. If the
    `listeners` function fails, the request is served without them, or answered 500 with `on_listeners_error="refuse"`.
    The span is named "HTTP GET" and so on, or `span_name(scope)`. It continues the request's `traceparent` header
    if `trust_traceparent`.
    """

    _request_noun = "ASGI scope"

    def __init__(
        self,
        app: Callable[[Scope, Receive, Send], Awaitable[None]],
        listeners: _PerRequest[Iterable[Listener]],
        *,
        span_name: Callable[[Scope], str] | None = None,
        trust_traceparent: bool = True,
        tags: _PerRequest[Iterable[str] | None] = None,
        metadata: _PerRequest[Mapping[str, Any] | None] = None,
        on_listeners_error: Literal["serve", "refuse"] = "serve",
    ) -> None:
        super().__init__(listeners, span_name, trust_traceparent, tags, metadata, on_listeners_error)
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        # A server's task may inherit the context of its start-up code, or of the connection's last request.
        # Only then is it worth detaching, which costs something at every `await`.
        inherits = eventbus.has_listeners() or eventbus.get_current_span()
        serving = self._serve(scope, receive, send)
        await (eventbus.detach(serving) if inherits else serving)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = self._values.copy()
        for argument, function, check in self._functions:
            try:
                made = function(scope)
                options[argument] = check(await made if hasattr(made, "__await__") else made)
            except Exception as error:
                if self._refuses_after(argument, error):
                    return await refuse(scope, receive, send)
        listeners, is_http = options.pop("listeners", None), scope["type"] == "http"
        if self._trust_traceparent and (traceparent := _traceparent(scope)):
            options["traceparent"] = traceparent
        name = options.pop("span_name", None) or (default_span_name(scope.get("method")) if is_http else "WebSocket")
        watch = RequestWatch()
        async with eventbus.register_event_listeners([*listeners, watch] if listeners else []):
            with eventbus.span(name, **options) as root:
                watch.open_span_ids.discard(root.span.span_id)
                exchange = Exchange(scope, receive, send, root, functools.partial(self._record_response, scope, root))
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
                    elif not exchange.has_status:
                        record_quietly(self._response_event(scope, root, 500))  # what a layer further out will answer
                    raise
                if not exchange.client_left:
                    exchange.note_status(500)  # what the server answers for an application that did not
                if is_http:  # a WebSocket outlives its runs, so it does not end as they do
                    root.end(watch.absorbed)

    def _record_response(self, scope: Scope, root: SpanBlock, status: int) -> None:
        run_in(root._scope, eventbus.record_event, self._response_event(scope, root, status))

    def _response_event(self, scope: Scope, root: SpanBlock, status: int) -> HttpResponseEvent:
        route = self._read_route(route_of, scope)
        return trusted_event(HttpResponseEvent, {"span": root.span, "status_code": status, "route": route})

    async def _wind_down(self, body: Body | None, watch: RequestWatch) -> None:
        if body:
            await close_body(body)
        for seconds in watch.pauses_until_spans_end(self):
            await asyncio.sleep(seconds)


def _traceparent(scope: Scope) -> str | None:
    values = [value for name, value in scope.get("headers", ()) if name.lower() == b"traceparent"]
    # Two of them are as malformed as one bad one.
    return values[0].decode("latin-1") if len(values) == 1 else None
