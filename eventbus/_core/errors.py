"""How a guard stops work or has it wait, and the marks that we leave on exceptions."""

from abc import ABCMeta
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeAlias

from eventbus._core import sources
from eventbus._core.event import Event
from eventbus._core.signals import report_failure
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock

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
    # Whether the later model calls of the same agent or conversation are refused too, as frameworks swallow a refusal.
    _stays = False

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
    return isinstance(error, ToolAnswer) and error.stands_in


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


class ToolAnswer(RunStopped):
    """Raised by a listener at a tool's start. A producer that can answer in the tool's place catches it.

    To any other producer it is a refusal, so the tool never runs.
    """

    _ends_the_run = False
    #: Whether `give()` returns or raises what the tool itself would have, so that it counts as run and not as denied.
    stands_in = False
    _result: Any = None
    _error: BaseException | None = None

    @property
    def stops_run(self) -> bool:
        """Whether the run must end here, with no word to its model."""
        return self._ends_the_run

    def give(self) -> Any:
        """Return what the tool's caller gets, or raise it. A denial raises itself."""
        if not self.stands_in:
            raise self
        if self._error is not None:
            raise self._error
        return self._result


class ToolDenied(ToolAnswer):
    """A `ToolPolicy` kept a tool from running. A framework tells its model `reason`, unless `stops_run` is set."""

    _stopped_by = "tool_policy"
    _NOT_ALLOWED = "a policy does not allow it"

    def __init__(self, tool: str, reason: str, stops_run: bool = False) -> None:
        super().__init__(tool, reason, stops_run)  # every field is an argument, which is what pickle keeps
        self.tool = tool
        self.reason = reason
        self._ends_the_run = self._stays = stops_run

    def __str__(self) -> str:
        return f"the tool {self.tool!r} was denied: {self.reason}"


class LoopDetected(RunStopped):
    """A cycle of `length` calls came round `repeats` times, and `tool` would have begun it again."""

    _stopped_by = "loop_guard"
    _stays = True

    def __init__(self, tool: str, repeats: int, length: int) -> None:
        super().__init__(tool, repeats, length)
        self.tool, self.repeats, self.length = tool, repeats, length

    def __str__(self) -> str:
        what = "this call has" if self.length == 1 else f"a cycle of {self.length} calls has"
        return f"the tool {self.tool!r} was refused: {what} had the same arguments and results {self.repeats} times"


class SecretFound(RunStopped):
    """A model call's input holds a secret of this `kind` in this `place`. The kind "masked" means it was unseen."""

    _stopped_by = "secret_guard"

    def __init__(self, kind: str, place: str) -> None:
        super().__init__(kind, place)
        self.kind, self.place = kind, place

    def __str__(self) -> str:
        if self.kind == "masked":
            return (
                f"the model call was not sent: {self.place} came masked, so SecretGuard cannot check it; "
                "give the transport masking=REDACTED, or register the guard in the worker instead"
            )
        return f"the model call was not sent: {self.place} holds a secret of the kind {self.kind}"


_jobs: Bounded[bool] = Bounded(limit=1000)
_lock = new_lock()


def note_reported(job: str) -> None:
    with _lock:
        _jobs.add(job, True)


def mark_if_reported(error: BaseException, job: str) -> None:
    if job in _jobs:
        mark_reported(error, sources.monotonic_ns())


Wait: TypeAlias = Callable[[], Awaitable[None]]
#: The guard that asked, the start that it heard, and what it wants awaited.
Waits: TypeAlias = list[tuple[object, Event, Wait]]

# On a start event, only while it is being delivered by a producer that can await.
_WAITS = "_waits"


def defer(guard: object, start: Event, wait: Wait) -> bool:
    """Have the producer of `start` await `wait()` before its work begins. A `RunStopped` from that refuses the work.

    Returns False if the producer cannot await. The guard must then decide before it returns.
    """
    waits: Waits | None = start.__dict__.get(_WAITS)
    if waits is not None:
        waits.append((guard, start, wait))
    return waits is not None


def is_deferred(start: Event) -> bool:
    """Whether a guard that heard `start` earlier has yet to answer."""
    return bool(start.__dict__.get(_WAITS))


def collecting(waits: Waits, deliver: Callable[[Event], Any]) -> Callable[[Event], Any]:
    """`deliver`, with what guards defer collected in `waits`."""

    def deliver_and_collect(start: Event) -> Any:
        start.__dict__[_WAITS] = waits
        try:
            return deliver(start)
        finally:
            del start.__dict__[_WAITS]

    return deliver_and_collect


async def await_all(waits: Waits) -> None:
    """In the order in which the guards heard the start. As in delivery, only a refusal reaches the producer."""
    stand_in = None
    for guard, start, wait in waits:
        try:
            await wait()
        except RunStopped as stop:
            stop._guard_id = id(guard)
            if not stands_in(stop):
                raise
            stand_in = stop  # a later guard may yet refuse the tool
        except Exception as error:
            if is_interruption(error) or getattr(guard, "raise_error", False) is True:
                raise
            report_failure(guard, start, error)
    if stand_in:
        raise stand_in
