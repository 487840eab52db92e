"""The exceptions that mean "stop" and "wait" rather than "failed", and the marks that we leave on exceptions."""

from abc import ABCMeta
from typing import Literal

Outcome = Literal["ok", "error", "cancelled", "interrupted"]

# When an exception was last reported. Kept on the exception, so that nothing else keeps it alive.
_REPORTED_AT = "_eventbus_reported_at"

#: What a host's signal handlers raise at the application, wherever it is. Like a Ctrl-C, these are no listener's own.
interruptions: set[type[Exception]] = set()


def is_interruption(error: BaseException) -> bool:
    return not isinstance(error, Exception) or type(error) in interruptions


class RunStopped(Exception):  # noqa: N818
    """Raised by a guard to stop a run. It always reaches the producer, and spans end as cancelled."""

    # The id of the listener that raised it, and whether it refused an event that another listener recorded.
    _guard_id: int | None = None
    _refused_an_effect = False
    # The class that it had in the process where it was raised.
    _foreign_class: str | None = None
    # False for an answer that a listener gives in a tool's place, after which the run may go on.
    _ends_the_run = True

    @property
    def _stopped_by(self) -> str:
        """The public reason on end events. The exception's text may hold content."""
        return self._foreign_class or type(self).__name__


class RunCancelled(RunStopped):
    """Raised by a cancelled `CancellationToken`."""

    _stopped_by = "cancellation"


class RunInterrupted(Exception, metaclass=ABCMeta):  # noqa: N818
    """A pause for human input: spans that it crosses end as interrupted.

    `RunInterrupted.register(TheirException)` gives a framework's own exception the same meaning.
    """


def gravity(error: BaseException) -> int:
    """Which of several listeners' errors reaches the producer: the lowest."""
    if is_interruption(error):
        return 0
    if not isinstance(error, RunStopped):
        return 4
    return 1 if error._ends_the_run else 3 if stands_in(error) else 2


def stands_in(error: BaseException) -> bool:
    """Whether this is a result for a tool, which any guard's refusal of that tool overrules."""
    return getattr(error, "_stands_in", False) is True


def mark_reported(error: BaseException, now_ns: int) -> None:
    pending = [error]
    while pending:
        error = pending.pop()
        error.__dict__[_REPORTED_AT] = now_ns
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def unreported(error: BaseException, since_ns: int) -> list[BaseException]:
    """The exception, or the parts of a group, that nobody has reported since that time."""
    if error.__dict__.get(_REPORTED_AT, since_ns - 1) >= since_ns:
        return []
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    parts = [part for member in error.exceptions for part in unreported(member, since_ns)]
    return [error] if list(map(id, parts)) == list(map(id, error.exceptions)) else parts
