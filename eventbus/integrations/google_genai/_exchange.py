"""One paid request, from its start to the last piece of its reply."""

import weakref
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import Any

from eventbus import LlmModel, RunStopped
from eventbus._formats.routes import Route
from eventbus._formats.values import plain
from eventbus._wire.exchange import Exchange
from eventbus.adapters import deferrable, read_or


def start_exchange(route: Route, provider: str) -> "GenaiExchange":
    reply, model = route.reply, LlmModel(route.model.model_id, provider)
    block = read_or(None, "a request", reply.open_block, model, route.body) or reply.open_block(model, {})
    deferrable(block.as_request()).start().expect_request(own_chunks=True)
    return GenaiExchange(block, model, reply)


class GenaiExchange(Exchange):
    """The library hands over JSON text for `client.models`, and objects of its own for `client.interactions`."""

    #: The last try that failed: its number, and why.
    failure: tuple[int, Exception] | None = None

    def take_whole(self, reply: Any) -> None:
        if hasattr(reply, "body"):
            self.read_whole(str(reply.body or "{}").encode())
        else:
            self.attempt(self._reply.read_body, plain(reply))
        self.end()

    def _take_piece(self, piece: Any) -> None:
        self.block.expect_no_request()  # the stream's consumer runs next
        self.read_document(str(piece.body).encode()) if hasattr(piece, "body") else self.read_event(plain(piece))

    def end(self, error: BaseException | None = None) -> None:
        self.failure = None
        super().end(error)

    def watch(self, pieces: Any) -> Any:
        """The same stream, plain or async. The span ends with it, also if it is dropped before its first piece."""
        watched = (self._watch_async if hasattr(pieces, "__anext__") else self._watch)(pieces)
        weakref.finalize(watched, self.closed).atexit = False
        return watched

    # The piece that finishes a reply is held until the stream has ended. Usage may follow it, and the
    # library runs tools as soon as it sees it, by when a budget must know what the reply cost.

    def _watch(self, pieces: Generator[Any, None, None]) -> Generator[Any, None, None]:
        held = []
        try:
            with closing(pieces):
                for piece in pieces:
                    self._take_piece(piece)
                    if self.is_complete:
                        held.append(piece)
                    else:
                        yield piece
        except BaseException as error:
            self.end(error)
            yield from held if _is_failure(error) else ()
            raise
        self.end_of_data()
        yield from held

    async def _watch_async(self, pieces: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        held = []
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    self._take_piece(piece)
                    if self.is_complete:
                        held.append(piece)
                    else:
                        yield piece
        except BaseException as error:
            self.end(error)
            for piece in held if _is_failure(error) else ():
                yield piece
            raise
        self.end_of_data()
        for piece in held:
            yield piece


def _is_failure(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, RunStopped)
