"""A guard that stops a run when asked to."""

from collections.abc import Generator
from typing import Any

from eventbus._core.errors import RunCancelled
from eventbus._core.event import Event
from eventbus._core.listener import EventListener
from eventbus._support.waits import Latch
from eventbus.events import (
    ConversationMessageStreamChunkEvent,
    StartSpanEvent,
    ToolExecutionStreamingChunkReceivedEvent,
)


class CancellationToken(EventListener):
    """Register it as a listener. Once cancelled, it raises `RunCancelled` at every start event and chunk.

    `await token` returns when it is cancelled, so that a hung call can be interrupted.
    """

    event_classes = (StartSpanEvent, ConversationMessageStreamChunkEvent, ToolExecutionStreamingChunkReceivedEvent)

    _limits_model_calls = True

    def __init__(self) -> None:
        self._reason: str | None = None
        self._waiters: set[Latch] = set()

    @property
    def cancelled(self) -> bool:
        return self._reason is not None

    @property
    def tripped(self) -> bool:
        return self.cancelled

    def cancel(self, reason: str = "the run was cancelled") -> None:
        """Cancel, from any thread. The first reason is kept."""
        if self._reason is None:
            self._reason = str(reason)
        for waiter in self._waiters.copy():
            waiter.set()

    def raise_if_stopped(self) -> None:
        """For long work that records no events of its own."""
        if self._reason is not None:
            raise RunCancelled(self._reason)

    async def wait(self) -> None:
        """Return once the token is cancelled."""
        self._waiters.add(waiter := Latch())
        try:
            if not self.cancelled:
                await waiter.await_set()
        finally:
            self._waiters.discard(waiter)

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()

    def __call__(self, event: Event) -> None:
        if self._reason is not None and event._refusable:
            self.raise_if_stopped()
