"""`invite` gives a ticket, and `join` runs a job that reports with it. The inviting process is the job's *home*."""

import contextlib
import hashlib
import secrets
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future

from eventbus import get_current_span, register_event_listeners, report_dropped
from eventbus._core import sources
from eventbus._core.binding import longest_lived
from eventbus._core.errors import unreported
from eventbus._core.scope import Block, Scope, scope_var
from eventbus._core.span import Frame, Lifetime, frame_var, live_frame, seat_var
from eventbus._spend.stores.ledger import flush_all
from eventbus._support.fork import start_thread
from eventbus._support.waits import running_loop
from eventbus.workers import _messages as messages
from eventbus.workers import _roster as roster
from eventbus.workers._home import Home, Transport
from eventbus.workers._link import Link, Relay, running_future
from eventbus.workers._local import LOCAL
from eventbus.workers._messages import MAX_DESTINATIONS, Destination, Item, News, Ticket
from eventbus.workers._roster import WORKER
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
