"""ASGI middleware that gives each request a block of listeners and a root span of its own."""

import asyncio
import inspect
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping, MutableMapping
from typing import Any

import eventbus
from eventbus._core.span import OWN_RUN, frame_var
from eventbus._support.log import log_failure, private_field
from eventbus.integrations._web import REFUSAL, UNKNOWN_PREFIX, HttpResponseEvent, Middleware, RequestWatch

__all__ = ["EventBusMiddleware", "HttpResponseEvent"]

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_Body = Generator[Any, Any, Any] | AsyncGenerator[Any, Any]

# How frameworks tell an endpoint that its client has left. By name, so as to import none of them.
_DISCONNECTS = frozenset({"ClientDisconnect", "ClientDisconnected", "WebSocketDisconnect"})
# The status that a server gives a WebSocket's handshake for each of these.
_HANDSHAKES = {"websocket.accept": 101, "websocket.close": 403}
_SENDER = ("stream_response", "starlette.responses")


class EventBusMiddleware(Middleware[Callable[[Scope, Receive, Send], Awaitable[None]]]):
    """Runs each HTTP request and WebSocket in a clean block of `listeners`, under a root span.

    `listeners`, `tags` and `metadata` are each a value, or a plain or async function of the ASGI scope. If the
    `listeners` function fails, the request is answered 500, or served without them with `on_listeners_error="serve"`.
    The span is named "HTTP GET" and so on, or `span_name(scope)`. It continues the `traceparent` header of a request
    that comes straight from a private address; `trust_traceparent` makes that every request, or none.
    """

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
                    return await _refuse(scope, receive, send)
        if not (is_http := scope["type"] == "http"):
            options.setdefault("span_name", "WebSocket")
        if traceparent := self._trusted_traceparent(scope):
            options["traceparent"] = traceparent
        watch = RequestWatch(self, options, scope.get("method"))
        traffic, outside = _Traffic(scope, receive, send, watch), frame_var.get()
        frame_var.set(OWN_RUN)
        try:
            async with watch.block():
                with watch.root as root:
                    await traffic.pass_through(self.app)
                    if is_http:  # a WebSocket outlives its runs, so it does not end as they do
                        root.end(watch.absorbed)
        finally:
            frame_var.set(outside)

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

    _has_status = _client_left = _is_answered = _is_streaming = False
    _body: _Body | None = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, watch: RequestWatch) -> None:
        self._scope, self._receive, self._send, self._watch, self._root = scope, receive, send, watch, watch.root

    async def pass_through(self, app: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        try:
            try:
                await app(self._scope, self.receive, self.send)
            finally:
                if self._client_left:
                    await _close_body(self._body)
                    for seconds in self._watch.pauses_until_spans_end():
                        await asyncio.sleep(seconds)
        except Exception as error:
            if self._client_left and (isinstance(error, OSError) or type(error).__name__ in _DISCONNECTS):
                self._root.set_outcome("cancelled")
                self._root.end(self._watch.absorbed if self._scope["type"] == "http" else None)
            else:
                self._note_status(500)  # what a layer further out will answer
            raise
        if not self._client_left:
            self._note_status(500)  # what the server answers for an application that did not

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] in ("http.disconnect", "websocket.disconnect"):
            self._note_disconnect()
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind.endswith("http.response.start"):
            self._note_status(message.get("status"))
        elif kind in _HANDSHAKES:
            self._note_status(_HANDSHAKES[kind])
        elif self._has_status and kind.startswith("http.response.") and not message.get("more_body"):
            self._is_answered = True
        elif message.get("more_body") and not self._is_streaming:
            self._is_streaming, self._body = True, _find_body()
        try:
            await self._send(message)
        except OSError:
            self._is_answered = False
            self._note_disconnect()
            raise

    def _note_status(self, status: object) -> None:
        if isinstance(status, int) and not self._has_status:
            self._has_status = True
            self._watch.record_response(int(status), self._watch.read_route(_route_of, self._scope))

    def _note_disconnect(self) -> None:
        # Servers also report a disconnect once the response is complete.
        if not self._is_answered:
            self._client_left = True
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
    with_included = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in with_included(getattr(router, "routes", ())):
        if _is_mount(route) and (match := route.path_regex.match(mounted + "/")):
            return str(route.path) + _mount_patterns(route, f"/{match['path']}"[:-1], scope)
        if hasattr(route, "host_regex") and route.matches(scope)[1]:
            return _mount_patterns(route, mounted, scope)
    return UNKNOWN_PREFIX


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


async def _close_body(body: _Body | None) -> None:
    """Starlette drops the generator of a client that has left, whose `with` blocks would wait for the collector."""
    if body is None:
        return
    from starlette.concurrency import run_in_threadpool

    try:
        # A sync generator may block as it closes, so it does that where its other steps ran.
        await (body.aclose() if isinstance(body, AsyncGenerator) else run_in_threadpool(body.close))
    except Exception as error:
        log_failure("A response's generator failed to close after its client left.", error=error)
