"""The server's side: a tool runs as a job of its caller's blocks."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import mcp.types

import eventbus
from eventbus._support.patches import Function
from eventbus.integrations.mcp._settings import LOCAL_TICKET, REDIS_TICKET, UNHEARD, current_settings
from eventbus.workers import join


async def _serve(meta: Any, run_tool: Callable[[], Awaitable[Any]]) -> tuple[Any, bool]:
    """Returns the result, once the caller's blocks have heard everything, and whether they could not be reached."""
    if (settings := current_settings()) is None or not isinstance(meta, Mapping):
        return await run_tool(), False
    if settings.transport and meta.get(REDIS_TICKET):
        joining = join(meta[REDIS_TICKET], settings.transport)
    elif ticket := meta.get(LOCAL_TICKET) or meta.get(REDIS_TICKET):
        joining = join(ticket)  # it reports a ticket that is for another transport
    elif isinstance(meta.get("traceparent"), str) and eventbus.has_listeners():
        async with eventbus.span("tools/call", traceparent=meta["traceparent"]):
            return await run_tool(), False
    else:
        return await run_tool(), False
    async with joining as job:
        return await run_tool(), job._never_reached_home


def serving_v1(handle_request: Function) -> Function:
    """`Server._handle_request` also sends the response, which must come after the job's end. So wrap its handler."""

    def handle(server: Any, *args: Any, **kwargs: Any) -> Any:
        handler = server.request_handlers.get(mcp.types.CallToolRequest)
        if handler and not isinstance(handler, _Handler):
            server.request_handlers[mcp.types.CallToolRequest] = _Handler(handler)
        return handle_request(server, *args, **kwargs)

    return handle


class _Handler:
    def __init__(self, handler: Function) -> None:
        self._handler = handler

    async def __call__(self, request: Any) -> Any:
        meta = request.params.meta
        result, is_unheard = await _serve(meta and meta.model_extra, lambda: self._handler(request))
        if is_unheard:  # in a copy, since a tool may return the same object to every caller
            marked = result.root.model_copy(update={"meta": {**(result.root.meta or {}), UNHEARD: True}})
            return type(result)(marked)
        return result


def serving_v2(on_request: Function) -> Function:
    """Around `ServerRunner._on_request`, which returns the result as JSON data."""

    async def handle(runner: Any, context: Any, method: str, params: Any) -> Any:
        meta = params.get("_meta") if method == "tools/call" and isinstance(params, Mapping) else None
        result, is_unheard = await _serve(meta, lambda: on_request(runner, context, method, params))
        return {**result, "_meta": {**(result.get("_meta") or {}), UNHEARD: True}} if is_unheard else result

    return handle
