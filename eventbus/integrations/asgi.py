"""ASGI middleware that gives each request a block of listeners and a root span of its own."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import eventbus
from eventbus import Event, EventListener, Listener, Public, SpanBlock
from eventbus._core.delivery import record_quietly, run_in
from eventbus._core.listener import as_listeners
from eventbus._records.bundled import bundled
from eventbus._spans.lineage import check_options
from eventbus._support.log import Once, log_failure
from eventbus.integrations._asgi.exchange import Exchange, Receive, Scope, Send, refuse
from eventbus.integrations._asgi.request import RequestWatch
from eventbus.integrations._asgi.routes import route_of
from eventbus.integrations._asgi.streamed_body import Body, close_body

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

_Value = TypeVar("_Value")
_PerRequest: TypeAlias = _Value | Callable[[Scope], _Value | Awaitable[_Value]]

# A client can send any word as the method.
_METHODS = frozenset("CONNECT DELETE GET HEAD OPTIONS PATCH POST PUT QUERY TRACE".split())
# How frameworks tell an endpoint that its client has left. By name, so as to import none of them.
_DISCONNECTS = frozenset({"ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"})
# How each argument that may differ by request is checked and copied.
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "listeners": as_listeners,
    "span_name": str,
    "tags": lambda tags: check_options({"tags": tags})["tags"],
    "metadata": lambda metadata: check_options({"metadata": metadata})["metadata"],
}


@bundled
class HttpResponseEvent(Event):
    """A response began. `route` is the pattern that matched, such as "/users/{id}", if the framework tells."""

    status_code: Public[int]
    route: Public[str | None] = None


class EventBusMiddleware:
    """Runs each HTTP request and WebSocket in a clean block of `listeners`, under a root span.

    `listeners`, `tags` and `metadata` are each a value, or a plain or async function of the ASGI scope. If the
    `listeners` function fails, the request is served without them, or answered 500 with `on_listeners_error="refuse"`.
    The span is named "HTTP GET" and so on, or `span_name(scope)`. It continues the request's `traceparent` header
    if `trust_traceparent`.
    """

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
        if isinstance(listeners, EventListener):
            raise TypeError("listeners is a list, or a function from the ASGI scope to a list; write [listener]")
        if not (span_name is None or callable(span_name)):
            raise TypeError(f"span_name is a function from the ASGI scope to a name, not {type(span_name).__name__}")
        if not (tags is None or callable(tags) or isinstance(tags, Iterable)):
            raise TypeError(f"tags is a list of strings, or a function that gives one, not {type(tags).__name__}")
        if on_listeners_error not in ("serve", "refuse"):
            raise ValueError(f'on_listeners_error is "serve" or "refuse", not {on_listeners_error!r}')
        self.app = app
        optional = {"span_name": span_name, "tags": tags, "metadata": metadata}
        given = {"listeners": listeners} | {name: value for name, value in optional.items() if value is not None}
        self._functions = {name: value for name, value in given.items() if callable(value)}
        self._values = {name: _CHECKS[name](value) for name, value in given.items() if not callable(value)}
        self._trust_traceparent = trust_traceparent
        self._refuses = on_listeners_error == "refuse"
        self._is_first = Once()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        # A server's task may inherit the context of its start-up code, or of the connection's last request.
        # Only then is it worth detaching, which costs something at every `await`.
        inherits = eventbus.has_listeners() or eventbus.get_current_span()
        serving = self._serve(scope, receive, send)
        await (eventbus.detach(serving) if inherits else serving)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        options = await self._options_for(scope)
        if (listeners := options.pop("listeners", None)) is None:
            fate = "a request was refused" if self._refuses else "a whole request went unheard"
            eventbus.report_dropped(self, 1, f"its listeners function failed, so {fate}")
            if self._refuses:
                return await refuse(scope, receive, send)
        if self._trust_traceparent and (traceparent := _traceparent(scope)):
            options["traceparent"] = traceparent
        name, watch = options.pop("span_name", None) or _default_name(scope), RequestWatch()
        async with eventbus.register_event_listeners([*listeners, watch] if listeners else []):
            with eventbus.span(name, **options) as root:
                watch.open_span_ids.discard(root.span.span_id)
                is_http = scope["type"] == "http"  # a WebSocket outlives its runs, so it does not end as they do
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
                    elif not exchange.has_status and (failed := self._response_event(scope, root, 500)):
                        record_quietly(failed)  # what a layer further out will answer
                    raise
                if not exchange.client_left:
                    exchange.note_status(500)  # what the server answers for an application that did not
                if is_http:
                    root.end(watch.absorbed)

    async def _options_for(self, scope: Scope) -> dict[str, Any]:
        """The value of each argument for this request. One whose function fails is left out."""
        options = self._values.copy()
        for name, function in self._functions.items():
            try:
                made: Any = function(scope)
                options[name] = _CHECKS[name](await made if hasattr(made, "__await__") else made)
            except Exception as error:
                is_refused = name == "listeners" and self._refuses
                if self._is_first(name):
                    fate = "refused" if is_refused else "served without it"
                    log_failure("EventBusMiddleware's %s function failed. Requests are %s.", name, fate, error=error)
                if is_refused:
                    break
        return options

    def _record_response(self, scope: Scope, root: SpanBlock, status: int) -> None:
        if response := self._response_event(scope, root, status):
            run_in(root._scope, eventbus.record_event, response)

    def _response_event(self, scope: Scope, root: SpanBlock, status: int) -> HttpResponseEvent | None:
        if not eventbus.has_listeners(HttpResponseEvent):
            return None
        try:
            route = route_of(scope)
        except Exception as error:  # it reads what frameworks do not promise
            route = None
            if self._is_first("route"):
                log_failure("EventBusMiddleware could not read a request's route.", error=error)
        return HttpResponseEvent(span=root.span, status_code=status, route=route)

    async def _wind_down(self, body: Body | None, watch: RequestWatch) -> None:
        if body:
            await close_body(body)
        if unended := await watch.wait_for_spans():
            eventbus.report_dropped(self, unended, "spans were still open when it gave up on a client that had left")


def _default_name(scope: Scope) -> str:
    """Without the path, which can hold a secret and has no bound on its values."""
    if scope["type"] == "websocket":
        return "WebSocket"
    return f"HTTP {scope['method']}" if scope.get("method") in _METHODS else "HTTP"


def _traceparent(scope: Scope) -> str | None:
    values = [value for name, value in scope.get("headers", ()) if name.lower() == b"traceparent"]
    # Two of them are as malformed as one bad one.
    return values[0].decode("latin-1") if len(values) == 1 else None
