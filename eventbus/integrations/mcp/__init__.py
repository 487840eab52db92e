"""An MCP tool call is a tool span, and its server's own work reports to the caller's blocks."""

import contextlib
import importlib.metadata
from collections.abc import Iterable
from typing import Any

from eventbus import Undo
from eventbus._support.optional import require
from eventbus._support.patches import lock
from eventbus.adapters import Patches
from eventbus.workers import RedisTransport

__all__ = ["instrument", "uninstrument"]

_mcp = require("mcp", "mcp", "eventbus.integrations.mcp")

from eventbus.integrations.mcp import _client, _server, _servers  # noqa: E402
from eventbus.integrations.mcp._settings import Settings, current_settings, in_force  # noqa: E402

_patches = Patches()


def instrument(transport: RedisTransport | None = None, *, trusted: Iterable[str] = ()) -> Undo:
    """Observe MCP tool calls. Call it both in the client and in the server, before either connects.

    A ticket goes only to a stdio server, or to a URL at or below one in `trusted`. For a server on another machine,
    give both sides the same `transport`.
    """
    return _apply(Settings(transport, trusted))


def _keep_instrumented() -> Undo:
    """Like `instrument`, with the settings that the program has given, if any."""
    return _apply(current_settings() or Settings(None, ()))


def _apply(settings: Settings) -> Undo:
    with lock:
        _patch()
        in_force.append(settings)

    def undo() -> None:
        with lock:
            with contextlib.suppress(ValueError):  # `uninstrument` came first
                in_force.remove(settings)
            if not in_force:
                _patches.undo()

    return Undo(undo)


def uninstrument() -> None:
    """Undo every `instrument` call."""
    with lock:
        in_force.clear()
        _patches.undo()


def _patch() -> None:
    version = importlib.metadata.version("mcp")
    major, minor = map(int, version.split(".")[:2])
    if not ((major == 1 and minor >= 30) or (major == 2 and minor >= 2)):
        raise ImportError(
            f"eventbus.integrations.mcp needs mcp 1.30 or a later 1.x, or 2.2 or a later 2.x, not {version}"
        )
    if major == 1:
        _patches.wrap(_module("server.lowlevel.server").Server, "_handle_request", _server.serving_v1)
    else:
        _patches.wrap(_module("server.runner").ServerRunner, "_on_request", _server.serving_v2)
        _patches.wrap(_mcp.Client, "call_tool", _client.observing_client)
    _patches.wrap(_mcp.ClientSession, "call_tool", _client.observing_session)
    _patches.wrap(_module("client.streamable_http").StreamableHTTPTransport, "post_writer", _servers.watching_http)
    _servers.watch_stdio(_module("client.stdio").stdio_client)


def _module(name: str) -> Any:
    return require(f"mcp.{name}", "mcp", "eventbus.integrations.mcp")
