"""Live event streams: the work runs in a block that feeds a channel, and the caller reads that."""

import asyncio
import contextlib
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextvars import copy_context
from typing import Any, Self

from eventbus._core.event import Event
from eventbus._core.listener import EventListener, as_event_classes
from eventbus._core.mailbox import Channel
from eventbus._core.registration import register_event_listeners
from eventbus._spans.cancellation import CancellationToken
from eventbus._support.waits import Latch
from eventbus.events import RunFinishedEvent


class EventStreamSink(EventListener):
    def __init__(self, event_classes: Any, buffer_size: int) -> None:
        self.event_classes = (Event,) if event_classes is None else as_event_classes(event_classes)
        self.channel = Channel[Event](self, buffer_size)
        self.is_wanted = True

    def __call__(self, event: Event) -> None:
        # What comes after the reader has chosen to leave is no loss.
        if self.is_wanted and self.channel.put(event):
            self.channel.slow_producer()


class StreamedWork:
    """Holds no reference to the reader, so that dropping the reader can cancel the run."""

    def __init__(self, work: Any, event_classes: Any, buffer_size: int) -> None:
        try:
            if not (inspect.isawaitable(work) or callable(work)):
                raise TypeError(f"a stream runs a coroutine or a function of no arguments, not {type(work).__name__}")
            if asyncio.isfuture(work):
                raise TypeError("a task is already running outside the stream's block; pass its coroutine")
            if inspect.isgeneratorfunction(work) or inspect.isasyncgenfunction(work):
                raise TypeError("a stream cannot run a generator function; pass a function that consumes it")
            if not isinstance(buffer_size, int) or buffer_size < 1:
                raise ValueError("buffer_size must be an integer of at least 1")
            self._sink = EventStreamSink(event_classes, buffer_size)
        except Exception:
            _discard(work)
            raise
        self.channel = self._sink.channel
        self.is_started = False
        self.output: Any = None
        self.error: BaseException | None = None
        self.task: asyncio.Task[Any] | None = None
        self.thread: threading.Thread | None = None
        self._work = work
        self._token = CancellationToken()
        self._token._limits_model_calls = False  # the program did not ask for a guard
        self._context = copy_context()
        self._own_loop_task: asyncio.Task[Any] | None = None

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Start on the reader's loop, or in a thread if the work or the reader is synchronous. It starts once."""
        if self.is_started:
            return
        self.is_started = True
        self.channel.attach_reader(loop, threading.get_ident())
        if loop and (inspect.isawaitable(self._work) or inspect.iscoroutinefunction(self._work)):
            self.task = loop.create_task(self._run_async(), name="eventbus stream", context=self._context)
            self.task.add_done_callback(self._after_task)
        else:
            self.thread = threading.Thread(target=self._context.run, args=[self._run_sync], name="eventbus stream")
            self.thread.daemon = True  # work that hangs must not keep the process from exiting
            self.thread.start()

    def cancel(self) -> None:
        """The reader has left. Safe from any thread and from a finalizer."""
        if not self.channel.is_closed:
            self._sink.is_wanted = False
            self._token.cancel("the stream's reader left")
            self.channel.close()
            if task := self.task or self._own_loop_task:
                with contextlib.suppress(RuntimeError):  # its loop has closed
                    task.get_loop().call_soon_threadsafe(task.cancel)
        if not self.is_started:
            self.is_started = True
            _discard(self._work)
        self.channel.items.clear()
        self.error = None

    async def _run_async(self) -> None:
        with self._listening():
            self._token.raise_if_stopped()
            self.output = await (self._work if inspect.isawaitable(self._work) else self._work())

    def _after_task(self, task: object) -> None:
        _discard(self._work)
        if not self.channel.is_closed:  # cancelled from outside before its first step
            self.error = asyncio.CancelledError()
            self.channel.close()

    def _run_sync(self) -> None:
        with self._listening():
            result = self._work if inspect.isawaitable(self._work) else self._work()
            self.output = asyncio.run(self._await_here(result)) if inspect.isawaitable(result) else result

    async def _await_here(self, awaitable: Any) -> Any:
        self._own_loop_task = asyncio.current_task()
        try:
            self._token.raise_if_stopped()
            return await awaitable
        finally:
            _discard(awaitable)

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        with register_event_listeners([self._sink, self._token]):
            try:
                yield
            except BaseException as error:
                # Nobody will read what the failed run's other tasks and threads go on to do.
                self._token.cancel("the stream's run failed")
                self.error = error if self._sink.is_wanted else None
        # For the reader alone: in an outer stream it would look like the end of that one.
        wants_last = self._sink.is_wanted and issubclass(RunFinishedEvent, tuple(self._sink.event_classes))
        self.channel.close(RunFinishedEvent(output=self.output) if wants_last and not self._token.cancelled else None)

    def raise_failure(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error


def _discard(work: object) -> None:
    if inspect.iscoroutine(work) and inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
        work.close()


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

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __anext__(self) -> Any:
        return anext(self._reader)

    def __next__(self) -> Any:
        return next(self._reader)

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
        self._run.start(asyncio.get_running_loop())
        while not channel.items and not channel.is_closed:
            if channel.notify_on_item((arrived := Latch()).set):
                await arrived.await_set()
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
        self._run.start(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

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
        self._run.start(None)
        while not channel.items and not channel.is_closed:
            if channel.notify_on_item((arrived := threading.Event()).set):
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
        self._run.start(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
