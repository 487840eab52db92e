"""The reading side of a stream, async and sync."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, Self

from eventbus._core.event import Event
from eventbus._core.queues.channel import Wakeup
from eventbus._streams.run import StreamedWork

# How long leaving a stream waits for the cancelled work to stop.
_STOP_SECONDS = 5.0
_READS_BETWEEN_YIELDS = 64

_Work = Awaitable[Any] | Callable[[], Any]
_EventClasses = type[Event] | Iterable[type[Event]] | None


class _Reader:
    def __init__(self, run: StreamedWork) -> None:
        self._run = run
        self._in_block = False

    @property
    def output(self) -> Any:
        """What the work returned, once it has."""
        return self._run.output

    @property
    def dropped(self) -> int:
        """How many events were lost because the buffer overflowed or the run had ended."""
        return self._run.channel.dropped

    def __del__(self) -> None:
        self._run.cancel()


class _Loop:
    """What a `for` loop outside a `with` block holds, so that `break` cancels the run at once."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[Event]:
        return self._reader.__anext__()  # type: ignore[no-any-return]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return self._reader.__next__()  # type: ignore[no-any-return]

    def __del__(self) -> None:
        self._reader._run.cancel()


class EventStream(_Reader):
    """What `stream_events` returns: an async iterator and an async context manager."""

    _reads = 0

    def __aiter__(self) -> AsyncIterator[Event]:
        return self if self._in_block else _Loop(self)

    async def __anext__(self) -> Event:
        run, channel = self._run, self._run.channel
        self._reads += 1
        if not self._reads % _READS_BETWEEN_YIELDS:
            await asyncio.sleep(0)  # a thread can keep the buffer full, and the loop has other work
        if channel.items:
            return channel.take()
        self._start()
        while not channel.items and not channel.is_closed:
            wakeup = Wakeup()
            if channel.notify_on_item(wakeup):
                await wakeup.future
        if channel.items:
            return channel.take()
        await self._wait_until_stopped()
        run.raise_failure()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Cancel the run if it is still going, and wait up to five seconds for it to stop."""
        self._run.cancel()
        await self._wait_until_stopped()

    async def __aenter__(self) -> Self:
        self._in_block = True
        self._start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _start(self) -> None:
        if not self._run.is_started:
            self._run.start(asyncio.get_running_loop())

    async def _wait_until_stopped(self) -> None:
        task, thread = self._run.task, self._run.thread
        if task and not task.done():
            await asyncio.wait([task], timeout=_STOP_SECONDS)
        deadline, pause = time.monotonic() + _STOP_SECONDS, 0.0002
        # Polled, because joining would need one more thread.
        while thread and thread.is_alive() and time.monotonic() < deadline:
            await asyncio.sleep(pause := min(pause * 2, 0.02))


class EventIterator(_Reader):
    """What `iter_events` returns: an iterator and a context manager."""

    def __iter__(self) -> Iterator[Event]:
        return self if self._in_block else _Loop(self)

    def __next__(self) -> Event:
        channel = self._run.channel
        self._start()
        while not channel.items and not channel.is_closed:
            arrived = threading.Event()
            if channel.notify_on_item(arrived.set):
                arrived.wait()
        if channel.items:
            return channel.take()
        self._wait_until_stopped()
        self._run.raise_failure()
        raise StopIteration

    def close(self) -> None:
        """Cancel the run if it is still going, and wait up to five seconds for it to stop."""
        self._run.cancel()
        self._wait_until_stopped()

    def __enter__(self) -> Self:
        self._in_block = True
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> None:
        if not self._run.is_started:
            self._run.start(None)

    def _wait_until_stopped(self) -> None:
        # The collector may close this iterator from the run's own thread.
        if self._run.thread and self._run.thread is not threading.current_thread():
            self._run.thread.join(_STOP_SECONDS)


def stream_events(work: _Work, event_classes: _EventClasses = None, *, buffer_size: int = 64) -> EventStream:
    """Run a coroutine, or a function of no arguments in a thread, and yield its events as they happen.

    The last event of a successful run is `RunFinishedEvent`, unless `event_classes` leaves it out. A
    failure is raised after the events that led to it. Leaving early cancels the run.
    """
    return EventStream(StreamedWork(work, event_classes, buffer_size))


def iter_events(work: _Work, event_classes: _EventClasses = None, *, buffer_size: int = 64) -> EventIterator:
    """The synchronous twin of `stream_events`. The work runs in a thread."""
    return EventIterator(StreamedWork(work, event_classes, buffer_size))
