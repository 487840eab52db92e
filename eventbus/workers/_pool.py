"""A process pool's jobs are bound to their blocks, as a thread pool's tasks are."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import eventbus
from eventbus import get_current_span
from eventbus._core import sources
from eventbus._core.binding import Binding, Lease
from eventbus._core.errors import mark_reported, unreported
from eventbus._support.log import Once, warn
from eventbus._support.patches import libraries_on
from eventbus._wire import switches
from eventbus.workers._jobs import Joining, heard_blocks, ticket_here
from eventbus.workers._local import LOCAL
from eventbus.workers._messages import Destination, News, Ticket
from eventbus.workers._roster import report_unheard

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_is_first = Once()
_read_ticket = functools.lru_cache(maxsize=16)(Ticket.from_text)


class ProcessPoolExecutor(concurrent.futures.ProcessPoolExecutor):
    """A process pool whose jobs report to the listeners and the span that were current at `submit`.

    Their guards hold there, and the workers observe the libraries that this process observes.
    """

    def submit(
        self, fn: Callable[_Params, _Result], /, *args: _Params.args, **kwargs: _Params.kwargs
    ) -> concurrent.futures.Future[_Result]:
        return Handover.submit(super().submit, fn, *args, **kwargs)


class Handover:
    """A `with` block in which `job` is given to a pool. Call `end` once the pool has done with it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._leases: list[Lease] = []
        ticket, welcome = self._invite() if heard_blocks() else (None, None)
        self.job = _PoolJob(function, ticket, welcome, libraries_on(), switches.offline.is_on)

    @classmethod
    def submit(cls, submit: Callable[..., _Result], function: Any, /, *args: Any, **kwargs: Any) -> _Result:
        if isinstance(function, _PoolJob) or not (heard_blocks() or libraries_on()):
            return submit(function, *args, **kwargs)
        with cls(function) as handover:
            future: Any = submit(handover.job, *args, **kwargs)
        future.add_done_callback(handover.end)
        return future  # type: ignore[no-any-return]

    def _invite(self) -> tuple[str | None, News | None]:
        try:
            home = LOCAL._home()
        except OSError as error:
            report_unheard(heard_blocks(), get_current_span(), f"no socket could be made ({type(error).__name__})")
            return None, None
        self._leases.append(lease := Binding.here().lease())
        invitation = home.invitation_for(heard_blocks(lease.scope), LOCAL._masking)
        invitation.lease = lease
        ticket = ticket_here([Destination(LOCAL._kind, home.address, invitation.path)], None)
        return invitation.text_of(ticket, LOCAL._ticket_masking), invitation.welcome()

    def __enter__(self) -> "Handover":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error:
            self.end()
        elif self.job.ticket:
            LOCAL._home().serve()  # home's threads start only now, after the pool has forked its workers

    def end(self, future: object = None) -> None:
        if self._leases:
            self._leases.pop().release()


class _PoolJob(NamedTuple):
    """What the worker runs. It knows what home wants to hear, so it connects only once it has an event to send."""

    function: Callable[..., Any]
    ticket: str | None
    welcome: News | None
    libraries: tuple[str, ...]
    #: In a scripted block. The script stays at home, so the job's model requests are refused.
    is_offline: bool

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_first(self.libraries):
            _observe(self.libraries)
        if switches.offline.is_on:
            switches.offline.reset()  # a worker that was forked inside a scripted block outlives it
        if not self.is_offline:
            return self._run(args, kwargs)
        with switches.turn_on(switches.offline):
            return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        began = sources.monotonic_ns()
        try:
            with Joining(self.ticket and _read_ticket(self.ticket), LOCAL, self.welcome) as job:
                result = self.function(*args, **kwargs)
        except Exception as error:
            # Pickle keeps the mark of a reported exception, unless the exception's class has its own way.
            keeps_marks = type(error).__reduce__ in (Exception.__reduce__, OSError.__reduce__)
            needs_mark = not (keeps_marks or unreported(error, began))
            if needs_mark or job._never_reached_home:
                raise _WithNews(error, needs_mark, job._never_reached_home and self.ticket) from error
            raise
        return _WithNews(result, False, self.ticket) if job._never_reached_home else result


def _observe(libraries: tuple[str, ...]) -> None:
    for library in set(libraries).difference(libraries_on()):
        try:
            eventbus.instrument(libraries=[library])
        except Exception as error:
            warn("A pool's worker does not observe %s.", library, error=error)


class _WithNews(Exception):  # noqa: N818
    """Unpickles at home as the result or the exception in it, and passes on what the job could not say itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unwrap, self.args

    def __str__(self) -> str:
        return "the exception above"


def _unwrap(outcome: Any, is_reported: bool, unused_ticket: str | None) -> Any:
    if is_reported:
        mark_reported(outcome, sources.monotonic_ns())
    if unused_ticket:
        ticket = _read_ticket(unused_ticket)
        report_unheard(
            LOCAL._own_blocks(ticket.destinations[0]), ticket.span, "its worker could not reach this process"
        )
    return outcome
