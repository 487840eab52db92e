"""An MCP tool call is a tool span, and its server's own work reports to the caller's blocks."""

import contextlib
import functools
import importlib.metadata
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import eventbus
from eventbus import Undo
from eventbus._spans.conversation import spanned_tools
from eventbus._spans.kinds import current_tool_request
from eventbus._support.log import private_field
from eventbus._support.patches import Function, lock, require, through
from eventbus.adapters import Patches, ToolAnswer
from eventbus.workers import RedisTransport, invite, join

__all__ = ["instrument", "uninstrument"]

_mcp = require("mcp", "mcp", __name__)
_to_thread = require("anyio.to_thread", "mcp", __name__)
_patches = Patches()


def instrument(transport: RedisTransport | None = None, *, trusted: Iterable[str] = ()) -> Undo:
    """Observe MCP tool calls. Call it both in the client and in the server, before either connects.

    A ticket goes only to a stdio server, or to a URL at or below one in `trusted`. For a server on another machine,
    give both sides the same `transport`.
    """
    if not isinstance(transport, RedisTransport | None):
        raise TypeError(f"transport is None or RedisTransport(client), not {type(transport).__name__}")
    if isinstance(trusted, str | bytes) or not isinstance(trusted, Iterable):
        raise TypeError(f"trusted is a list of URLs, not {type(trusted).__name__}")
    places = [_place_of(str(url)) for url in trusted]
    if () in places:
        raise ValueError(f'trusted[{places.index(())}] is not a plain URL, such as "https://tools.example.com/mcp"')
    return _apply(_Settings(transport, places))


def _keep_instrumented() -> Undo:
    """Like `instrument`, with the settings that the program has given, if any."""
    return _apply(_current_settings() or _Settings(None, []))


def _apply(settings: "_Settings") -> Undo:
    with lock:
        _patch()
        _in_force[key := object()] = settings
    return Undo(lambda: _withdraw(key))


def uninstrument() -> None:
    """Undo every `instrument` call."""
    _withdraw(*_in_force)


def _withdraw(*keys: object) -> None:
    with lock:
        for key in keys:
            _in_force.pop(key, None)
        if not _in_force:
            _patches.undo()


def _patch() -> None:
    version = importlib.metadata.version("mcp")
    major, minor = map(int, version.split(".")[:2])
    if not ((major == 1 and minor >= 30) or (major == 2 and minor >= 2)):
        raise ImportError(f"{__name__} needs mcp 1.30 or a later 1.x, or 2.2 or a later 2.x, not {version}")
    if major == 1:
        _patches.wrap(_module("server.lowlevel.server").Server, "_handle_request", through(_serving_v1))
    else:
        _patches.wrap(_module("server.runner").ServerRunner, "_on_request", through(_serving_v2))
        _patches.wrap(_mcp.Client, "call_tool", through(_observing_client))
    _patches.wrap(_mcp.ClientSession, "call_tool", through(_observing_session))
    _patches.wrap(_mcp.ClientSession, "list_tools", through(_noting_tools))
    _patches.wrap(_module("client.streamable_http").StreamableHTTPTransport, "post_writer", through(_watching_http))
    _watch_stdio(_module("client.stdio").stdio_client)


def _module(name: str) -> Any:
    return require(f"mcp.{name}", "mcp", "eventbus.integrations.mcp")


# Settings

_LOCAL_TICKET, _REDIS_TICKET = "eventbus/local-ticket", "eventbus/redis-ticket"
#: In a result: the server had a ticket, and could not report with it.
_UNHEARD = "eventbus/unheard"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Settings(NamedTuple):
    transport: RedisTransport | None
    trusted: list[tuple[object, ...]]


def _place_of(url: str) -> tuple[object, ...]:
    """A URL's scheme, host, port and path segments. Empty if it is no HTTP URL, or a server might read it otherwise."""
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
    except (ValueError, KeyError):
        return ()
    segments = [each for each in unquote(parts.path).split("/") if each]
    is_plain = parts.scheme in _DEFAULT_PORTS and parts.hostname and "*" not in parts.hostname and "\\" not in url
    return (parts.scheme, parts.hostname, port, *segments) if is_plain and ".." not in segments else ()


#: One for each `instrument` call that has not been undone. The last applies, and with none every wrapper lies idle.
_in_force: dict[object, _Settings] = {}


def _current_settings() -> _Settings | None:
    return next(reversed(_in_force.copy().values()), None)


# The client: one tool span for each call, with a `traceparent` and tickets in the call's `_meta`


class _McpServer:
    """The sender on `events_dropped` for a server that could not report."""


_SERVER = _McpServer()


async def _observing_session(
    call_tool: Function, /, session: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Around `ClientSession.call_tool`, which sends one request."""
    settings = _current_settings()
    # A proxy passes on its own caller's `_meta`, whose tickets were meant for the proxy alone.
    if settings and (meta := kwargs.get("meta")):
        kwargs["meta"] = {key: value for key, value in meta.items() if key not in (_LOCAL_TICKET, _REDIS_TICKET)}
    if not (settings and eventbus.has_listeners()):
        return await call_tool(session, name, arguments, *args, **kwargs)

    async def send() -> Any:
        span, tickets = eventbus.get_current_span(), await _tickets_for(_address_of(session), settings)
        kwargs["meta"] = {"traceparent": span and span.traceparent, **(kwargs.get("meta") or {}), **tickets}
        result = await call_tool(session, name, arguments, *args, **kwargs)
        if tickets and result.meta and result.meta.pop(_UNHEARD, None):
            result.meta = result.meta or None
            reason = "an MCP server could not report with its ticket; give both sides the same transport"
            eventbus.report_dropped(_SERVER, 1, reason)
            eventbus.record_event(eventbus.JobLostEvent(reason=reason))
        return result

    return await _in_tool_span(name, arguments, send)


async def _noting_tools(list_tools: Function, /, session: Any, *args: Any, **kwargs: Any) -> Any:
    """A guard then judges these tools at their spans, where the model can be told of a denial, and not in its reply."""
    result = await list_tools(session, *args, **kwargs)
    if _current_settings():
        spanned_tools.update({tool.name: session for tool in result.tools})
    return result


async def _observing_client(
    call_tool: Function, /, client: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Around `Client.call_tool` of mcp 2.x, which may send several requests for one call, as when it needs input."""
    if not (_current_settings() and eventbus.has_listeners()):
        return await call_tool(client, name, arguments, *args, **kwargs)
    return await _in_tool_span(name, arguments, lambda: call_tool(client, name, arguments, *args, **kwargs))


async def _in_tool_span(name: str, arguments: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    # A call with the wrong types is left for the library to refuse in its own way.
    if not (isinstance(name, str) and isinstance(arguments, dict | None)) or _has_a_span(name, arguments or {}):
        return await call()
    async with contextlib.AsyncExitStack() as stack:
        try:
            block = await stack.enter_async_context(eventbus.tool_span(name, arguments))
        except ToolAnswer as answer:
            return _mcp.types.CallToolResult.model_validate(answer.give())
        result = await call()
        block.set_result(data := result.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude_none=True))
        if data.get("isError"):
            block.set_outcome("error")
        elif data.get("resultType") == "input_required":
            block.set_outcome("interrupted")
        return result


def _has_a_span(name: str, arguments: dict[str, Any]) -> bool:
    """Whether the current span is a framework's for this very call. A framework may add its server's name."""
    if (request := current_tool_request()) is None:
        return False
    ours, theirs = (re.sub(r"\W", "_", each) for each in (name, request.name))
    return request.name == name or (ours in theirs and dict(request.args) == arguments)


async def _tickets_for(address: str | None, settings: _Settings) -> dict[str, str]:
    """A stdio server gets a ticket for each transport, since it need not have the client's Redis."""

    def issue() -> dict[str, str]:
        tickets = {
            _LOCAL_TICKET: invite() if address == _STDIO or not settings.transport else None,
            _REDIS_TICKET: invite(settings.transport) if settings.transport else None,
        }
        return {key: ticket for key, ticket in tickets.items() if ticket}

    place = _place_of(address or "")
    if address != _STDIO and not any(each == place[: len(each)] for each in settings.trusted):
        return {}
    issued: dict[str, str] = await _to_thread.run_sync(issue)  # `invite` may wait for Redis
    return issued


# Which server a session talks to. A session knows only its streams, so the transports are watched.

_STDIO = "stdio"
# By the id of an open transport's write stream: _STDIO, or its URL. The streams of mcp 2.x allow no weak reference.
_addresses: dict[int, str] = {}


def _address_of(session: Any) -> str | None:
    """None for a transport that is not watched, or that was opened before `instrument`."""
    holder = getattr(session, "_dispatcher", session)
    return _addresses.get(id(private_field(holder, "_write_stream", "its server gets no ticket")))


@contextlib.contextmanager
def _known_as(address: str, write_stream: object) -> Iterator[None]:
    _addresses[id(write_stream)] = address
    try:
        yield
    finally:
        del _addresses[id(write_stream)]


async def _watching_http(
    post_writer: Function, transport: Any, client: Any, reader: Any, writer: Any, write_stream: Any, *others: Any
) -> Any:
    """`post_writer` runs for as long as a streamable HTTP connection lasts, whichever function opened it."""
    with _known_as(str(transport.url), write_stream):
        return await post_writer(transport, client, reader, writer, write_stream, *others)


@functools.cache
def _watch_stdio(stdio_client: Any) -> None:
    """Frameworks import `stdio_client` by name, so a patch of its module would miss them.

    This wraps, once and for good, the generator function that `asynccontextmanager` keeps in its closure.
    """
    cell = stdio_client.__closure__[stdio_client.__code__.co_freevars.index("func")]
    connect = contextlib.asynccontextmanager(cell.cell_contents)

    async def watched(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with connect(*args, **kwargs) as (read_stream, write_stream):
            with _known_as(_STDIO, write_stream):
                yield read_stream, write_stream

    cell.cell_contents = watched


# The server: a tool runs as a job of its caller's blocks


async def _serve(meta: Any, run_tool: Callable[[], Awaitable[Any]]) -> tuple[Any, bool]:
    """Returns the result, once the caller's blocks have heard everything, and whether they could not be reached."""
    if (settings := _current_settings()) is None or not isinstance(meta, Mapping):
        return await run_tool(), False
    if settings.transport and meta.get(_REDIS_TICKET):
        joining = join(meta[_REDIS_TICKET], settings.transport)
    elif ticket := meta.get(_LOCAL_TICKET) or meta.get(_REDIS_TICKET):
        joining = join(ticket)  # it reports a ticket that is for another transport
    elif isinstance(meta.get("traceparent"), str) and eventbus.has_listeners():
        async with eventbus.span("tools/call", traceparent=meta["traceparent"]):
            return await run_tool(), False
    else:
        return await run_tool(), False
    async with joining as job:
        return await run_tool(), job._never_reached_home


def _serving_v1(handle_request: Function, /, server: Any, *args: Any, **kwargs: Any) -> Any:
    """`Server._handle_request` also sends the response, which must come after the job's end. So wrap its handler."""
    handler = server.request_handlers.get(_mcp.types.CallToolRequest)
    if handler and getattr(handler, "func", None) is not _handling_v1:
        server.request_handlers[_mcp.types.CallToolRequest] = functools.partial(_handling_v1, handler)
    return handle_request(server, *args, **kwargs)


async def _handling_v1(handler: Function, request: Any) -> Any:
    meta = request.params.meta
    result, is_unheard = await _serve(meta and meta.model_extra, lambda: handler(request))
    if is_unheard:  # in a copy, since a tool may return the same object to every caller
        return type(result)(result.root.model_copy(update={"meta": {**(result.root.meta or {}), _UNHEARD: True}}))
    return result


async def _serving_v2(on_request: Function, runner: Any, context: Any, method: str, params: Any) -> Any:
    """Around `ServerRunner._on_request`, which returns the result as JSON data."""
    meta = params.get("_meta") if method == "tools/call" and isinstance(params, Mapping) else None
    result, is_unheard = await _serve(meta, lambda: on_request(runner, context, method, params))
    return {**result, "_meta": {**(result.get("_meta") or {}), _UNHEARD: True}} if is_unheard else result
