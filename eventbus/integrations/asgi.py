"""ASGI middleware that gives each request a block of listeners and a root span of its own."""

import asyncio
import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping, MutableMapping
from typing import Any, Literal, TypeAlias, TypeVar

import eventbus
from eventbus import Listener, SpanBlock
from eventbus._core.delivery import record_quietly, run_in
from eventbus._core.event import trusted_event
from eventbus._core.span import OWN_RUN, frame_var
from eventbus._support.log import log_failure, private_field
from eventbus.integrations._web import (
    REFUSAL,
    UNKNOWN_PREFIX,
    HttpResponseEvent,
    Middleware,
    RequestWatch,
    default_span_name,
)

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_Body = Generator[Any, Any, Any] | AsyncGenerator[Any, Any]
_Value = TypeVar("_Value")
_PerRequest: TypeAlias = _Value | Callable[[Scope], _Value | Awaitable[_Value]]

# How frameworks tell an endpoint that its client has left. By name, so as to import none of them.
_DISCONNECTS = frozenset({"ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"})
# The status that a server gives a WebSocket's handshake for each of these.
_HANDSHAKES = {"websocket.accept": 101, "websocket.close": 403}
_SENDER = ("stream_response", "starlette.responses")


class EventBusMiddleware(Middleware):
    """Runs each HTTP request and WebSocket in a clean block of `listeners`, under a root span.

    `listeners`, `tags` and `metadata` are each a value, or a plain or async function of the ASGI scope. If the
    `listeners` function fails, the request is answered 500, or served without them with `on_listeners_error="serve"`.
    The span is named "HTTP GET" and so on, or `span_name(scope)`. It continues the `traceparent` header of a request
    that comes straight from a private address; `trust_traceparent` makes that every request, or none.
    """

    _request_noun = "ASGI scope"

    def __init__(
        self,
        app: Callable[[Scope, Receive, Send], Awaitable[None]],
        listeners: _PerRequest[Iterable[Listener]],
        *,
        span_name: Callable[[Scope], str] | None = None,
        trust_traceparent: bool | None = None,
        tags: _PerRequest[Iterable[str] | None] = None,
        metadata: _PerRequest[Mapping[str, Any] | None] = None,
        on_listeners_error: Literal["serve", "refuse"] = "refuse",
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
        frame_var.set(OWN_RUN)
        options = self._values.copy()
        for argument, function, check in self._functions:
            try:
                made = function(scope)
                options[argument] = check(await made if hasattr(made, "__await__") else made)
            except Exception as error:
                if self._refuses_after(argument, error):
                    return await _refuse(scope, receive, send)
        listeners, is_http = options.pop("listeners", None), scope["type"] == "http"
        if traceparent := self._trusted_traceparent(scope):
            options["traceparent"] = traceparent
        name = options.pop("span_name", None) or (default_span_name(scope.get("method")) if is_http else "WebSocket")
        watch = RequestWatch()
        async with eventbus.register_event_listeners([*listeners, watch] if listeners else []):
            with eventbus.span(name, **options) as root:
                watch.open_span_ids.discard(root.span.span_id)
                traffic = _Traffic(scope, receive, send, root, functools.partial(self._record_response, scope, root))
                try:
                    try:
                        await self.app(scope, traffic.receive, traffic.send)
                    finally:
                        if traffic.client_left:
                            await self._wind_down(traffic.body, watch)
                except Exception as error:
                    if traffic.client_left and (isinstance(error, OSError) or type(error).__name__ in _DISCONNECTS):
                        root.set_outcome("cancelled")
                        root.end(watch.absorbed if is_http else None)
                    elif not traffic.has_status:
                        record_quietly(self._response_event(scope, root, 500))  # what a layer further out will answer
                    raise
                if not traffic.client_left:
                    traffic.note_status(500)  # what the server answers for an application that did not
                if is_http:  # a WebSocket outlives its runs, so it does not end as they do
                    root.end(watch.absorbed)

    def _record_response(self, scope: Scope, root: SpanBlock, status: int) -> None:
        run_in(root._scope, eventbus.record_event, self._response_event(scope, root, status))

    def _response_event(self, scope: Scope, root: SpanBlock, status: int) -> HttpResponseEvent:
        route = self._read_route(_route_of, scope)
        return trusted_event(HttpResponseEvent, {"span": root.span, "status_code": status, "route": route})

    async def _wind_down(self, body: _Body | None, watch: RequestWatch) -> None:
        if body:
            await _close_body(body)
        for seconds in watch.pauses_until_spans_end(self):
            await asyncio.sleep(seconds)

    def _trusted_traceparent(self, scope: Scope) -> str | None:
        headers = scope.get("headers", ())
        values: list[bytes] = [value for name, value in headers if name.lower() == b"traceparent"]
        if len(values) != 1:  # two of them are as malformed as one bad one
            return None
        address, *_ = scope.get("client") or [None]
        is_trusted = self._trusts(address, (name.decode("latin-1") for name, _ in headers))
        return values[0].decode("latin-1") if is_trusted else None


class _Traffic:
    """Passes messages through, and notes in the root span how the response went."""

    has_status = client_left = _is_answered = _is_streaming = False
    body: _Body | None = None

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, root: SpanBlock, on_status: Callable[[int], None]
    ) -> None:
        self._scope, self._receive, self._send, self._root = scope, receive, send, root
        self._on_status = on_status

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] in ("http.disconnect", "websocket.disconnect"):
            self._note_disconnect()
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind.endswith("http.response.start"):
            self.note_status(message.get("status"))
        elif kind in _HANDSHAKES:
            self.note_status(_HANDSHAKES[kind])
        elif self.has_status and kind.startswith("http.response.") and not message.get("more_body"):
            self._is_answered = True
        elif message.get("more_body") and not self._is_streaming:
            self._is_streaming, self.body = True, _find_body()
        try:
            await self._send(message)
        except OSError:
            self._is_answered = False
            self._note_disconnect()
            raise

    def note_status(self, status: object) -> None:
        if isinstance(status, int) and not self.has_status:
            self.has_status = True
            self._on_status(int(status))
            if status >= 500:
                self._root.set_outcome("error")

    def _note_disconnect(self) -> None:
        # Servers also report a disconnect once the response is complete.
        if not self._is_answered:
            self.client_left = True
            if self._scope["type"] == "http":  # for a WebSocket, it is the usual way to end
                self._root.set_outcome("cancelled")


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    """Answer 500 without calling the application."""
    prefix = ""
    if scope["type"] == "websocket":
        await receive()
        if "websocket.http.response" not in (scope.get("extensions") or ()):
            return await send({"type": "websocket.close", "code": 1011})
        prefix = "websocket."
    headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(REFUSAL))]
    await send({"type": f"{prefix}http.response.start", "status": 500, "headers": headers})
    await send({"type": f"{prefix}http.response.body", "body": REFUSAL})


def _route_of(scope: Mapping[str, Any]) -> str | None:
    """The pattern that a request matched under Starlette or FastAPI. Never its path, which can hold a secret."""
    route = _with_include_prefix(scope)
    pattern = "" if _is_mount(route) else getattr(route, "path", None) or ""
    if "app_root_path" in scope:  # a mount has moved what it matched to the end of the root path
        mounted = scope.get("root_path", "").removeprefix(scope["app_root_path"])
        pattern = _mount_patterns(scope.get("router"), mounted, scope) + pattern
    return str(pattern) or None


def _with_include_prefix(scope: Mapping[str, Any]) -> object:
    """FastAPI names the route as its own router declared it, and keeps apart where that router was included."""
    route = scope.get("route")
    included = scope["fastapi"].get("effective_route_context") if "fastapi" in scope else None
    if included and (route is included.original_route or not hasattr(route, "path")):
        return included.starlette_route or included
    return route


def _is_mount(route: object) -> bool:
    return hasattr(route, "routes") and hasattr(route, "path_regex")


def _mount_patterns(router: object, mounted: str, scope: Mapping[str, Any]) -> str:
    """The scope keeps only the text that the mounts matched, so they are looked up again."""
    if not mounted:
        return ""
    for route in _routes_in(router):
        if _is_mount(route) and (match := route.path_regex.match(mounted + "/")):
            return str(route.path) + _mount_patterns(route, f"/{match['path']}"[:-1], scope)
        if hasattr(route, "host_regex") and route.matches(scope)[1]:
            return _mount_patterns(route, mounted, scope)
    return UNKNOWN_PREFIX


def _routes_in(router: object) -> Iterable[Any]:
    with_included = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    return with_included(getattr(router, "routes", ()))


def _find_body() -> _Body | None:
    """Call this from `send`. ASGI does not pass the response along, but its method is among the callers."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != _SENDER:
        frame = frame.f_back
    loss = "a response's generator stays open after its client leaves"
    body = private_field(frame.f_locals.get("self"), "body_iterator", loss) if frame else None
    if inspect.isasyncgen(body) and body.ag_frame and body.ag_code.co_name == "iterate_in_threadpool":
        body = body.ag_frame.f_locals.get("iterator")
    return body if inspect.isgenerator(body) or inspect.isasyncgen(body) else None


async def _close_body(body: _Body) -> None:
    """Starlette drops the generator of a client that has left, whose `with` blocks would wait for the collector."""
    from starlette.concurrency import run_in_threadpool

    try:
        # A sync generator may block as it closes, so it does that where its other steps ran.
        await (body.aclose() if isinstance(body, AsyncGenerator) else run_in_threadpool(body.close))
    except Exception as error:
        log_failure("A response's generator failed to close after its client left.", error=error)
