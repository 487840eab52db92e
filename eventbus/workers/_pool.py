"""A process pool's jobs are bound to their blocks, as a thread pool's tasks are."""

import concurrent.futures
import functools
import json
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar

from eventbus._core import sources
from eventbus._core.binding import Binding, Lease, call_under
from eventbus._core.errors import mark_reported, unreported
from eventbus._core.scope import scope_var
from eventbus._core.span import frame_var, seat_var
from eventbus._spend.stores.ledger import flush_all
from eventbus._support.fork import after_fork
from eventbus._support.log import Once, warn
from eventbus._support.patches import libraries_on, observe
from eventbus._wire import switches
from eventbus.workers._jobs import Job, heard_blocks, home_for, ticket_here
from eventbus.workers._local import LOCAL
from eventbus.workers._messages import Destination, News, Ticket
from eventbus.workers._roster import report_unheard

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_is_first = Once()


class ProcessPoolExecutor(concurrent.futures.ProcessPoolExecutor):
    """A process pool whose jobs report to the listeners and the span that were current at `submit`.

    Their guards hold there, and the workers observe the libraries that this process observes.
    """

    def submit(
        self, fn: Callable[_Params, _Result], /, *args: _Params.args, **kwargs: _Params.kwargs
    ) -> concurrent.futures.Future[_Result]:
        future: concurrent.futures.Future[_Result] = Handover.submit(super().submit, fn, *args, **kwargs)
        return future


class Handover:
    """A `with` block in which `job` is given to a pool. Call `end` once the pool has done with it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._leases: list[Lease] = []  # in a list, so that only one thread can take it
        orders = self._invite() if heard_blocks() else None
        self.job = functools.partial(_run, orders or _orders(None, None), function)

    @classmethod
    def submit(cls, submit: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "func", None) is _run or not (libraries_on() or heard_blocks()):
            return submit(function, *args, **kwargs)
        with cls(function) as handover:
            future = submit(handover.job, *args, **kwargs)
        future.add_done_callback(handover.end)
        return future

    def _invite(self) -> str | None:
        if (home := home_for(LOCAL, heard_blocks())) is None:
            return None
        self._home = home
        self._leases.append(lease := Binding.here().lease.take())
        invitation = home.invitation_for(heard_blocks(lease.scope), LOCAL._masking)
        invitation.held_by = lease
        ticket = ticket_here([Destination(LOCAL._kind, home.address, invitation.path)], None)
        key = ticket.span and ticket.span.span_id, ticket.model_span, libraries_on(), switches.offline.is_on
        if (last := invitation.last_orders)[0] != key:
            last = invitation.last_orders = key, _orders(ticket.to_text(LOCAL._ticket_masking), invitation.welcome())
        return last[1]

    def __enter__(self) -> "Handover":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error:
            self.end()
        elif self._leases:
            self._home.serve()  # home's threads start only now, after the pool has forked its workers

    def end(self, future: object = None) -> None:
        if self._leases:
            self._leases.pop().release()


def _orders(ticket: str | None, welcome: News | None) -> str:
    """All that a worker must know for a job, as one text, which is quick to send and to compare."""
    return json.dumps([ticket, welcome, libraries_on(), switches.offline.is_on])


class _Joined:
    """A worker's join of a ticket, which connects at its first event. Until then, later jobs can use it too."""

    def __init__(self, orders: str) -> None:
        self.orders = orders
        self.ticket, welcome, libraries, self.is_offline = json.loads(orders)
        _observe(libraries)
        self.context = context = copy_context()
        self.job = context.run(Job(self.ticket, LOCAL, welcome).__enter__)
        self.place = context.run(scope_var.get), context.run(frame_var.get), context.run(seat_var.get)

    def leave(self) -> None:
        self.context.run(self.job.__exit__)


_unused: list[_Joined] = []
after_fork(_unused.clear)


def _run(orders: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _unused and _unused[0].orders != orders:
        _unused.pop().leave()
    joined, began = _unused.pop() if _unused else _Joined(orders), sources.monotonic_ns()
    if switches.offline.is_on:
        switches.offline.reset()  # a worker that was forked inside a scripted block outlives it
    # A block's script stays at home, so its job's model requests are refused.
    offline = switches.turn_on(switches.offline) if joined.is_offline else None
    try:
        result = call_under(*joined.place, function, args, kwargs)
    except Exception as error:
        # Pickle keeps the mark of a reported exception, unless the exception's class has its own way.
        keeps_marks = type(error).__reduce__ in (Exception.__reduce__, OSError.__reduce__)
        needs_mark = not (keeps_marks or unreported(error, began))
        if needs_mark or joined.job._never_reached_home:
            raise _WithNews(error, needs_mark, joined.job._never_reached_home and joined.ticket) from error
        raise
    finally:
        if offline:
            offline.undo()
        if any(link.is_opened for link in joined.job._links):
            joined.leave()
        else:
            _unused.append(joined)
            flush_all()  # the job may have a quota of its own, and its pool may end this process at any time
    return _WithNews(result, False, joined.ticket) if joined.job._never_reached_home else result


def _observe(libraries: list[str]) -> None:
    observed = libraries_on()
    for library in libraries:
        try:
            if library not in observed and _is_first(library):
                observe(libraries=[library])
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
        ticket = Ticket.from_text(unused_ticket)
        blocks = LOCAL._own_blocks(ticket.destinations[0])
        report_unheard(blocks, ticket.span, "its worker could not reach this process")
    return outcome
