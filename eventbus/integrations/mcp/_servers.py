"""Which server a client's session talks to. A session knows only its streams, so the transports are watched."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from eventbus._support.log import private_field
from eventbus._support.patches import Function

STDIO = "stdio"
# By the id of an open transport's write stream: STDIO, or its URL. The streams of mcp 2.x allow no weak reference.
_addresses: dict[int, str] = {}


def address_of(session: Any) -> str | None:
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


def watching_http(post_writer: Function) -> Function:
    """`post_writer` runs for as long as a streamable HTTP connection lasts, whichever function opened it."""

    async def write(transport: Any, client: Any, reader: Any, writer: Any, write_stream: Any, *others: Any) -> Any:
        with _known_as(str(transport.url), write_stream):
            return await post_writer(transport, client, reader, writer, write_stream, *others)

    return write


@functools.cache
def watch_stdio(stdio_client: Any) -> None:
    """Frameworks import `stdio_client` by name, so a patch of its module would miss them.

    This wraps, once and for good, the generator function that `asynccontextmanager` keeps in its closure.
    """
    cell = stdio_client.__closure__[stdio_client.__code__.co_freevars.index("func")]
    connect = contextlib.asynccontextmanager(cell.cell_contents)

    async def watched(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with connect(*args, **kwargs) as (read_stream, write_stream):
            with _known_as(STDIO, write_stream):
                yield read_stream, write_stream

    cell.cell_contents = watched
