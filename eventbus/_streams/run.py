"""The producing side of a stream: runs the work in a block that feeds a channel."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import Iterator
from contextvars import copy_context
from typing import Any

from eventbus._core.event import Event
from eventbus._core.listener import EventListener, as_event_classes
from eventbus._core.queues.channel import Channel
from eventbus._core.registration import register_event_listeners
from eventbus._streams.cancellation import CancellationToken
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
        self._context = copy_context()
        self._own_loop_task: asyncio.Task[Any] | None = None

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Start on the reader's loop, or in a thread if the work or the reader is synchronous."""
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
                succeeded = False
            else:
                succeeded = True
        # For the reader alone: in an outer stream it would look like the end of that one.
        wants_last = (
            succeeded and self._sink.is_wanted and issubclass(RunFinishedEvent, tuple(self._sink.event_classes))
        )
        self.channel.close(RunFinishedEvent(output=self.output) if wants_last else None)

    def raise_failure(self) -> None:
        error, self.error = self.error, None
        if error:
            raise error


def _discard(work: object) -> None:
    if inspect.iscoroutine(work) and inspect.getcoroutinestate(work) == inspect.CORO_CREATED:
        work.close()
