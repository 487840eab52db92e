"""An MCP server, on either line of the `mcp` package: `python -m tests.workers.mcp_server [options]`."""

import argparse
import contextlib
import functools
import json
import os
import signal
import socket

try:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as Server

server = Server("tools", log_level="CRITICAL")


@functools.cache
def client(url):
    import openai

    return openai.AsyncOpenAI(base_url=url + "/v1", api_key="none")


@server.tool()
async def research(url: str, times: int) -> str:
    """Asks a model several times."""
    for _ in range(times):
        reply = await client(url).chat.completions.create(model="inner", messages=[{"role": "user", "content": "hi"}])
    return reply.choices[0].message.content


@server.tool()
def show_meta(context: Context) -> str:
    """What the call's `_meta` held, less the protocol's own keys."""
    meta = context.request_context.meta or {}
    meta = meta if isinstance(meta, dict) else meta.model_extra
    return json.dumps({key: value for key, value in meta.items() if "modelcontextprotocol" not in key})


@server.tool()
def die() -> str:
    import eventbus

    with eventbus.llm_span("inner", "hi"):
        os.kill(os.getpid(), signal.SIGKILL)


def observe(options, stack):
    import eventbus
    from eventbus.integrations.mcp import instrument
    from eventbus.recording import Recorder
    from eventbus.workers import RedisTransport

    instrument(options.redis and RedisTransport(__import__("redis").Redis.from_url(options.redis)))
    eventbus.instrument(libraries=["openai"])
    if options.record:
        stack.enter_context(eventbus.register_event_listeners([stack.enter_context(Recorder(options.record))]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--plain", action="store_true", help="a server that has never heard of eventbus")
    parser.add_argument("--socket", type=int, help="serve streamable HTTP on this inherited socket")
    parser.add_argument("--redis")
    parser.add_argument("--record")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        if not options.plain:
            observe(options, stack)
        if options.socket is None:
            server.run()
        else:
            import uvicorn

            config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
            uvicorn.Server(config).run([socket.socket(fileno=options.socket)])
