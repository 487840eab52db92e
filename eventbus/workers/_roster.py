"""The jobs that blocks are waiting to hear out, so that a block is told of each one that it has missed."""

import weakref
from collections.abc import Iterable

from eventbus import JobLostEvent, Span, report_dropped
from eventbus._core.delivery import deliver_to_blocks, run_in
from eventbus._core.scope import Block, Scope
from eventbus._core.signals import report_failure
from eventbus._support.fork import after_fork, new_lock

_MAX_NAMED_JOBS = 100_000
# A job drops out of this table once no block waits for it and no session hears it.
_by_name: "weakref.WeakValueDictionary[str, AwaitedJob]" = weakref.WeakValueDictionary()
_lock = new_lock()
after_fork(_by_name.clear)


class Worker:
    """The sender on `events_dropped` for what goes wrong between processes."""


WORKER = Worker()


class AwaitedJob:
    """Until this job is released, each of its blocks that ends is first told that the job was lost."""

    def __init__(self, blocks: Iterable[Block], span: Span | None) -> None:
        self.span = span
        self.has_begun = False
        #: Whether home has heard all that the job did before it last flushed, and no event since.
        self.has_flushed = False
        self._blocks = [block for block in blocks if block.is_open]
        self._told: list[Block] = []
        self._wait()

    def release(self) -> list[Block]:
        """Stop waiting for the job. Returns the blocks that were still waiting."""
        return [block for block in self._blocks if block.before_close.pop(self, None)]

    def lose(self, reason: str) -> bool:
        """Tell the blocks that are still waiting that they have missed work. Returns whether there were any."""
        if waiting := self.release():
            self._told = waiting
            _tell(waiting, JobLostEvent(reason=reason, span=self.span))
        return bool(waiting)

    def withdraw_loss(self) -> None:
        """The job only seemed lost, so take that back and wait for it again."""
        self._blocks, self._told = self._told, []
        _tell(self._blocks, JobLostEvent(reason="the worker has come back", is_withdrawn=True, span=self.span))
        self._wait()

    def _wait(self) -> None:
        for block in self._blocks:
            block.before_close[self] = self._on_block_end

    def _on_block_end(self, block: Block) -> None:
        if not self.has_flushed and block.current():  # a forked child has no say in its parent's jobs
            reason = "a block ended before its job had been heard to the end"
            _tell([block], JobLostEvent(reason=reason, span=self.span))
            report_dropped(WORKER, 1, reason)


def expect(name: str, blocks: Iterable[Block], span: Span | None) -> AwaitedJob:
    """Wait for the job whose ticket has this name. It takes the place of an earlier job of that name."""
    job = AwaitedJob(blocks, span)
    with _lock:
        _by_name[name] = job
        oldest = next(iter(_by_name)) if len(_by_name) > _MAX_NAMED_JOBS else None
    if oldest:
        _give_up(oldest, f"more than {_MAX_NAMED_JOBS:,} jobs were waiting to be heard")
    return job


def forget(name: str) -> None:
    """The job of this name will never run, unless it has begun already."""
    if (job := _by_name.get(name)) and not job.has_begun:
        job.release()


def begin(name: str | None, blocks: Iterable[Block]) -> AwaitedJob:
    """A job has begun to report to these blocks."""
    if name is None:
        return AwaitedJob(blocks, None)
    if expected := _take(name):
        expected.release()
    job = expect(name, blocks, expected.span if expected else None)
    job.has_begun = True
    return job


def note_finished(name: str) -> None:
    """The result of the job of this name has arrived, so whatever home has not heard by now is lost."""
    if (job := _by_name.get(name)) and not job.has_flushed:
        _give_up(name, "a job finished without being heard to the end")


def report_unheard(blocks: Iterable[Block], span: Span | None, reason: str) -> None:
    """A whole job runs with no way to report to these blocks."""
    AwaitedJob(blocks, span).lose(reason)
    report_dropped(WORKER, 1, f"a whole job goes unheard: {reason}")


def _take(name: str) -> AwaitedJob | None:
    with _lock:
        return _by_name.pop(name, None)


def _give_up(name: str, reason: str) -> None:
    if (job := _take(name)) and job.lose(reason):
        report_dropped(WORKER, 1, reason)


def _tell(blocks: list[Block], event: JobLostEvent) -> None:
    try:
        run_in(Scope(tuple(blocks)), deliver_to_blocks, event)
    except Exception as error:  # the code that happens to be running did not record this event
        report_failure(WORKER, event, error)
