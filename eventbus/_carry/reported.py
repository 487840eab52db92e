"""Jobs whose exception has been reported here, for queues that rebuild the exception and so lose its mark."""

from eventbus._core import sources
from eventbus._core.errors import mark_reported
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock

_jobs: Bounded[bool] = Bounded(limit=1000)
_lock = new_lock()


def note_reported(job: str) -> None:
    with _lock:
        _jobs.add(job, True)


def mark_if_reported(error: BaseException, job: str) -> None:
    if job in _jobs:
        mark_reported(error, sources.monotonic_ns())
