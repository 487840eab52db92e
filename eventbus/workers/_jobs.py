"""`invite` gives a ticket, and `join` or a process pool runs a job with it. The inviter is the job's *home*."""

import concurrent.futures
import contextlib
import functools
import hashlib
import json
import secrets
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, ParamSpec, TypeVar

from eventbus import get_current_span, register_event_listeners, report_dropped
from eventbus._core import sources
from eventbus._core.binding import Binding, Lease, call_under, longest_lived
from eventbus._core.errors import mark_reported, unreported
from eventbus._core.scope import Block, Scope, scope_var
from eventbus._core.span import Frame, Lifetime, frame_var, live_frame, seat_var
from eventbus._spend.stores.ledger import flush_all
from eventbus._support.fork import after_fork, start_thread
from eventbus._support.log import Once, warn
from eventbus._support.patches import libraries_on, observe
from eventbus._support.waits import running_loop
from eventbus._wire import switches
from eventbus.workers import _messages as messages
from eventbus.workers import _roster as roster
from eventbus.workers._home import Home, Transport
from eventbus.workers._link import Link, Relay, running_future
from eventbus.workers._local import LOCAL
from eventbus.workers._messages import MAX_DESTINATIONS, Destination, Item, News, Ticket
from eventbus.workers._roster import WORKER, report_unheard
from eventbus.workers._session import PAID_STARTS, offer_seat, stand_in


def invite(transport: Transport | None = None, *, job_id: str | None = None) -> str | None:
    """Return a ticket with which another process reports to the blocks and the span that are current now.

    It lapses when those blocks end. If nobody listens there is none, and `join` takes that None too. The default
    transport reaches this user's processes on this machine. With a `job_id`, the blocks expect one job to
    join with the ticket, and are told that it was lost if none has by the time of `settle`, or of their own end.
    """
    transport, job_name = _checked(transport), None if job_id is None else _name_of(job_id)
    blocks = heard_blocks()
    if not blocks:
        return None
    destinations, own = list[Destination](), list[Block]()
    for block in blocks:
        link = _link_of(block)
        # A job passes on its own ticket, so that the next job reports straight home, also after this one has ended.
        if link and link.transport._route == transport._route and len(destinations) < MAX_DESTINATIONS - 1:
            link.open()
            if job_name:
                link.send(Item(messages.EXPECT, job_name).to_text(), at_once=False, is_event=False)
            link.catch_up()  # so that home hears the cause before the effect
            if link.stop or not link.broken:
                destinations.append(link.destination)
        else:
            own.append(block)
    if own and (home := home_for(transport, own)):
        path = home.invitation_for(longest_lived(own), transport._masking).path
        home.serve()
        destinations.append(Destination(transport._kind, home.address, path))
        # While the transport is failing, a job may run without a word to home. So expect one for every ticket.
        if job_name := job_name or (secrets.token_hex(8) if home.is_cut_off else None):
            roster.expect(job_name, longest_lived(own), get_current_span())
    return ticket_here(destinations, job_name).to_text(transport._ticket_masking) if destinations else None


def settle(job_id: str, *, has_run: bool = True) -> None:
    """Say that an expected job's result has arrived, so that it is lost unless it was heard, or that it never ran."""
    job_name = _name_of(job_id)
    if has_run:
        return roster.note_finished(job_name)
    roster.forget(job_name)
    for link in filter(None, map(_link_of, heard_blocks())):
        link.send(Item(messages.FORGET, job_name).to_text(), at_once=True, is_event=False)


def _name_of(job_id: str) -> str:
    """A job's id may be any text, so its ticket has a digest, which is short and holds no content."""
    return hashlib.sha256(str(job_id).encode(errors="replace")).hexdigest()[:24]


def home_for(transport: Transport, blocks: Iterable[Block]) -> Home | None:
    try:
        return transport._home()
    except OSError as error:
        roster.report_unheard(blocks, get_current_span(), f"no socket could be made ({type(error).__name__})")
        return None


class Job(contextlib.ContextDecorator):
    """What `join` returns. `contextmanager` would not do: it assigns to an exception, which a frozen one refuses."""

    def __init__(self, ticket: str | None, transport: Transport, welcome: News | None = None) -> None:
        """With home's `welcome` known beforehand, the job connects only once it has something to say."""
        self._ticket, self._transport, self._welcome = ticket, transport, welcome

    def _recreate_cm(self) -> "Job":
        """Each call of a decorated function is a job of its own."""
        return Job(self._ticket, self._transport)

    def __enter__(self) -> "Job":
        if ticket := self._read_ticket():
            try:
                if self._welcome is None:
                    self._connect()
                self._step_in(ticket)
            except BaseException:
                self.__exit__()
                raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stack.close()
        finally:
            self._disconnect()

    async def __aenter__(self) -> "Job":
        if not running_loop():
            return self.__enter__()
        if ticket := self._read_ticket():
            connecting = _in_a_thread(self._connect)
            try:
                await sys.modules["asyncio"].wrap_future(connecting)
            except BaseException:
                connecting.add_done_callback(lambda _: _in_a_thread(self._disconnect))
                raise
            self._step_in(ticket)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A coroutine that is being closed may not await.
        if isinstance(error, GeneratorExit) or not (self._links and running_loop()):
            return self.__exit__()
        self._stack.close()
        await sys.modules["asyncio"].wrap_future(_in_a_thread(self._disconnect))

    def flush(self) -> None:
        """Wait until the inviting blocks have heard everything so far, as leaving the block does."""
        flush_all()
        for link in self._links:
            link.flush()

    @property
    def _never_reached_home(self) -> bool:
        """Whether the job tried to report and could not. Home learns that only if the job's result says so."""
        has_bad_ticket = bool(self._ticket) and not self._links
        return has_bad_ticket or any(link.is_opened and not link.was_welcomed for link in self._links)

    def _name_failure(self, error: BaseException, name: str) -> None:
        """A queue raises a job's exception again at home. Tell home its name there, so that it is reported once."""
        for link in self._links if not unreported(error, self._began) else ():
            link.ask(Item(messages.RAISED, name).to_text())

    def _read_ticket(self) -> Ticket | None:
        """Make a link to each home that the ticket names. No ticket, or a bad one, gives None."""
        self._links: list[Link] = []
        self._stack, self._began = contextlib.ExitStack(), sources.monotonic_ns()
        if not self._ticket:
            return None
        try:
            ticket = Ticket.from_text(self._ticket)
            if any(destination.transport != self._transport._kind for destination in ticket.destinations):
                raise ValueError("its ticket is for another transport; pass join() the same kind as invite()")
        except ValueError as error:
            report_dropped(WORKER, 1, f"a whole job goes unheard: {error}")
            return None
        self._links = [Link(self._transport, destination, ticket.name) for destination in ticket.destinations]
        return ticket

    def _relays(self) -> list[Relay]:
        """Connect and open no block, for a caller that hands over events itself, and then calls `__exit__`."""
        self._read_ticket()
        self._connect()
        return list(map(Relay, self._links))

    def _connect(self) -> None:
        for link in self._links:
            link.open()

    def _disconnect(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._links:
                stack.callback(flush_all)  # the job may have a quota of its own
            for link in self._links:
                stack.callback(link.close)

    def _step_in(self, ticket: Ticket) -> None:
        """Open a block for each home, and make the ticket's span the current one."""
        stack = self._stack
        for link in self._links:
            if self._welcome:
                link.take_in(self._welcome)
            if ticket.model_span:
                link.wants = link.wants | PAID_STARTS
            _step_out_of(stack, self._transport._own_blocks(link.destination))
            stack.enter_context(register_event_listeners([Relay(link)]))
        if ticket.span:
            frame_var.set(Frame(ticket.span, lifetime := Lifetime(), live_frame()))
            stack.callback(setattr, lifetime, "is_open", False)
            stack.callback(seat_var.set, seat_var.get())
            seat_var.set(stand_in(ticket.span, *ticket.model_span) if ticket.model_span else None)


def join(ticket: str | None, transport: Transport | None = None) -> Job:
    """A block whose events go to the blocks that issued `ticket`, and whose work their guards can stop.

    Leaving it waits until they have heard everything; `async with` does so without blocking the event loop. If they
    cannot be reached, or the ticket is no good, the work goes on unheard, and `events_dropped` says so.
    """
    return Job(ticket, _checked(transport))


def ticket_here(destinations: list[Destination], job_name: str | None) -> Ticket:
    return Ticket(destinations, get_current_span(), offer_seat(), job_name)


def heard_blocks(scope: Scope | None = None) -> tuple[Block, ...]:
    """The blocks that a ticket must lead to."""
    blocks = (scope or scope_var.get()).live_blocks()
    return tuple(block for block in blocks if block.subscriptions and not block.is_process_wide)


def _in_a_thread(work: Callable[[], None]) -> Future[None]:
    """A thread of its own runs `work` to its end, even if the task that awaits it is cancelled."""

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except BaseException as error:
            done.set_exception(error)

    done = running_future()
    try:
        start_thread(run)
    except RuntimeError:  # the process is out of threads
        run()
    return done


def _step_out_of(stack: contextlib.ExitStack, invited: tuple[Block, ...]) -> None:
    """A process may join its own ticket. Leave the ticket's blocks for that time, or they hear each event twice."""
    origins, scope = {block.origin for block in invited}, scope_var.get()
    if any(block.origin in origins for block in scope.blocks):
        stack.callback(scope_var.set, scope)
        scope_var.set(Scope(tuple(block for block in scope.blocks if block.origin not in origins)))


def _link_of(block: Block) -> Link | None:
    listener = block.subscriptions[0].listener if block.subscriptions else None
    return listener.link if isinstance(listener, Relay) else None


def _checked(transport: object) -> Transport:
    if not isinstance(transport, Transport | None):
        raise TypeError(f"transport is None or RedisTransport(client), not {type(transport).__name__}")
    return transport or LOCAL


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
