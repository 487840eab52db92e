"""The client's side: one tool span for each call, with a `traceparent` and tickets in the call's `_meta`."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any

import anyio.to_thread
import mcp.types

import eventbus
from eventbus._spans.kinds import current_tool_request
from eventbus._support.patches import Function
from eventbus.adapters import ToolAnswer
from eventbus.integrations.mcp._servers import STDIO, address_of
from eventbus.integrations.mcp._settings import LOCAL_TICKET, REDIS_TICKET, UNHEARD, Settings, current_settings
from eventbus.workers import invite


class McpServer:
    """The sender on `events_dropped` for a server that could not report."""


_SERVER = McpServer()


def observing_session(call_tool: Function) -> Function:
    """Around `ClientSession.call_tool`, which sends one request."""

    async def call(session: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any) -> Any:
        settings = current_settings()
        # A proxy passes on its own caller's `_meta`, whose tickets were meant for the proxy alone.
        if settings and (meta := kwargs.get("meta")):
            kwargs["meta"] = {key: value for key, value in meta.items() if key not in (LOCAL_TICKET, REDIS_TICKET)}
        if not (settings and eventbus.has_listeners()):
            return await call_tool(session, name, arguments, *args, **kwargs)

        async def send() -> Any:
            span, tickets = eventbus.get_current_span(), await _tickets_for(address_of(session), settings)
            kwargs["meta"] = {"traceparent": span and span.traceparent, **(kwargs.get("meta") or {}), **tickets}
            result = await call_tool(session, name, arguments, *args, **kwargs)
            if tickets and result.meta and result.meta.pop(UNHEARD, None):
                result.meta = result.meta or None
                _report_unheard()
            return result

        return await _in_tool_span(name, arguments, send)

    return call


def observing_client(call_tool: Function) -> Function:
    """Around `Client.call_tool` of mcp 2.x, which may send several requests for one call, as when it needs input."""

    async def call(client: Any, name: str, arguments: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (current_settings() and eventbus.has_listeners()):
            return await call_tool(client, name, arguments, *args, **kwargs)
        return await _in_tool_span(name, arguments, lambda: call_tool(client, name, arguments, *args, **kwargs))

    return call


async def _in_tool_span(name: str, arguments: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    # A call with the wrong types is left for the library to refuse in its own way.
    if not (isinstance(name, str) and isinstance(arguments, dict | None)) or _has_a_span(name, arguments or {}):
        return await call()
    async with contextlib.AsyncExitStack() as stack:
        try:
            block = await stack.enter_async_context(eventbus.tool_span(name, arguments))
        except ToolAnswer as answer:
            return mcp.types.CallToolResult.model_validate(answer.give())
        result = await call()
        block.set_result(data := result.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude_none=True))
        if data.get("isError"):
            block.set_outcome("error")
        elif data.get("resultType") == "input_required":
            block.set_outcome("interrupted")
        return result


def _has_a_span(name: str, arguments: dict[str, Any]) -> bool:
    """Whether the current span is a framework's for this very call. A framework may add its server's name."""
    request = current_tool_request()
    if request is None:
        return False
    return request.name == name or (_plain(name) in _plain(request.name) and dict(request.args) == arguments)


def _plain(name: str) -> str:
    return re.sub(r"\W", "_", name)


async def _tickets_for(address: str | None, settings: Settings) -> dict[str, str]:
    """A stdio server gets a ticket for each transport, since it need not have the client's Redis."""

    def issue() -> dict[str, str]:
        tickets = {
            LOCAL_TICKET: invite() if address == STDIO or not settings.transport else None,
            REDIS_TICKET: invite(settings.transport) if settings.transport else None,
        }
        return {key: ticket for key, ticket in tickets.items() if ticket}

    if address is None or not (address == STDIO or settings.trusts(address)):
        return {}
    return await anyio.to_thread.run_sync(issue)  # `invite` may wait for Redis


def _report_unheard() -> None:
    reason = "an MCP server could not report with its ticket; give both sides the same transport"
    eventbus.report_dropped(_SERVER, 1, reason)
    eventbus.record_event(eventbus.JobLostEvent(reason=reason))
