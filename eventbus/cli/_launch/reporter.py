"""A child process's line to the program."""

import atexit
import contextlib
from contextvars import Context

from eventbus import EndSpanEvent, Event, EventListener, StartSpanEvent, get_event_listeners
from eventbus._support.fork import after_fork, new_lock
from eventbus.workers import join


class _Job:
    """A joined ticket whose listeners hear only what they are handed, since its block is in a context of its own."""

    def __init__(self, ticket: str) -> None:
        self._context, self._stack = Context(), contextlib.ExitStack()
        self._context.run(self._stack.enter_context, join(ticket))
        self.listeners = self._context.run(get_event_listeners)

    def end(self) -> None:
        self._context.run(self._stack.close)


class Reporter(EventListener):
    """Sends events to the blocks behind a ticket, as one job for each stretch of time in which a span is open.

    Pools kill their idle workers, and a forked child runs no exit handler. Neither is a loss between two jobs.
    """

    refuses_starts = True

    def __init__(self, ticket: str) -> None:
        self._ticket = ticket
        self._lock = new_lock()
        self._forget()
        after_fork(self._forget)
        atexit.register(self._end_job)

    @property
    def first_chunk_only(self) -> bool:  # type: ignore[override]
        job = self._job
        return job is None or all(getattr(listener, "first_chunk_only", False) for listener in job.listeners)

    def _forget(self) -> None:
        self._job: _Job | None = None
        # The ids of the open spans, and a mark for each event that is being sent.
        self._unfinished: set[object] = set()

    def __call__(self, event: Event) -> None:
        span_id = event.span.span_id if event.span and getattr(event, "owns_span", False) else None
        sending = object()
        try:
            with self._lock:
                self._unfinished.add(sending)
                if span_id and isinstance(event, StartSpanEvent):
                    self._unfinished.add(span_id)
                job = self._job or self._begin_job()
            for listener in job.listeners:
                listener(event)
        finally:
            with self._lock:
                self._unfinished -= {sending, span_id if isinstance(event, EndSpanEvent) else None}
                if not self._unfinished:
                    self._end_job()

    def _begin_job(self) -> _Job:
        job = _Job(self._ticket)
        # The lock does not keep out a finalizer or a greenlet, which may have begun a job meanwhile.
        if self._job:
            job.end()
        self._job = self._job or job
        return self._job

    def _end_job(self) -> None:
        """Under the lock, so that home has heard this job out before the next one begins."""
        with self._lock:
            job, self._job = self._job, None
            if job:
                job.end()
