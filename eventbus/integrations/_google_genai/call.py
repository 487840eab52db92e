"""One paid request, from its start to the last piece of its reply."""

import weakref
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing
from typing import Any

from eventbus import (
    LlmCompletion,
    LlmSpanBlock,
    Message,
    ModelSpanBlock,
    RunStopped,
    TokenUsage,
    ToolRequest,
)
from eventbus._reading.values import input_only
from eventbus.adapters import contained


class Call:
    """A subclass reads one API's replies. A reply that is not streamed is its only piece."""

    #: Whether the model has said that it is done.
    is_finished = False
    _has_ended = False
    usage: TokenUsage | None = None
    #: The last try that failed: its number, and why.
    failure: tuple[int, Exception] | None = None

    def __init__(self, block: LlmSpanBlock | ModelSpanBlock) -> None:
        self.block = block.as_request().start()
        self.text: list[str] = []
        self.thoughts: list[str] = []
        self.tool_requests: list[ToolRequest] = []
        self.hosted: list[ToolRequest] = []
        #: Further fields of the completion.
        self.fields: dict[str, Any] = {}

    def read(self, piece: Any) -> None:
        """Take in a piece of the reply."""
        raise NotImplementedError

    def read_rest(self) -> None:
        """Take in what is known only when no piece follows."""

    def take(self, piece: Any, *, is_streamed: bool = False) -> None:
        known = len(self.text)
        with contained("a google-genai reply"):
            self.read(piece)
        if is_streamed and isinstance(self.block, LlmSpanBlock):
            for text in self.text[known:]:
                self.block.add_chunk(text)

    def end(self, error: BaseException | None = None, *, is_streamed: bool = False) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        with contained("a google-genai reply"):
            self.read_rest()
        with contained("a google-genai reply"):
            message = Message("".join(self.text), "assistant", self.tool_requests)
            usage = input_only(self.usage) if is_streamed and not self.is_finished else self.usage
            self.fields.update(reasoning="".join(self.thoughts) or None, hosted_tool_calls=self.hosted or None)
            self.block.set_result(LlmCompletion(message, usage, **self.fields))
        self.failure = None
        self.block.end(error)

    def abandon(self) -> None:
        self.end(GeneratorExit(), is_streamed=True)

    def watch(self, pieces: Any) -> Any:
        """The same stream, plain or async. The span ends with it, also if it is dropped before its first piece."""
        watched = (self._watch_async if hasattr(pieces, "__anext__") else self._watch)(pieces)
        weakref.finalize(watched, self.abandon).atexit = False
        return watched

    # The piece that finishes a reply is held until the stream has ended. Usage may follow it, and the
    # library runs tools as soon as it sees it, by when a budget must know what the reply cost.

    def _watch(self, pieces: Generator[Any, None, None]) -> Generator[Any, None, None]:
        held = []
        try:
            with closing(pieces):
                for piece in pieces:
                    self.take(piece, is_streamed=True)
                    if self.is_finished:
                        held.append(piece)
                    else:
                        yield piece
        except BaseException as error:
            self.end(error, is_streamed=True)
            yield from held if _is_failure(error) else ()
            raise
        self.end(is_streamed=True)
        yield from held

    async def _watch_async(self, pieces: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        held = []
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    self.take(piece, is_streamed=True)
                    if self.is_finished:
                        held.append(piece)
                    else:
                        yield piece
        except BaseException as error:
            self.end(error, is_streamed=True)
            for piece in held if _is_failure(error) else ():
                yield piece
            raise
        self.end(is_streamed=True)
        for piece in held:
            yield piece


def _is_failure(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, RunStopped)
