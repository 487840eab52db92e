"""Inviting a worker, and joining as one."""

import contextlib
from collections.abc import Iterable

from eventbus import register_event_listeners, report_dropped
from eventbus._core import sources
from eventbus._core.errors import unreported
from eventbus._core.scope import Block, Scope, scope_var
from eventbus._core.span import Frame, Lifetime, frame_var, live_frame, seat_var
from eventbus._spend.stores.ledger import flush_all
from eventbus.workers import _wire as wire
from eventbus.workers._link import Link
from eventbus.workers._local import LOCAL
from eventbus.workers._relay import Relay
from eventbus.workers._seats import PAID_STARTS, stand_in
from eventbus.workers._session import WORKER
from eventbus.workers._ticket import MAX_DESTINATIONS, Destination, Ticket
from eventbus.workers._transport import Transport


def invite(transport: Transport | None = None) -> str | None:
    """Return a ticket with which another process reports to the blocks and the span that are current now.

    It lapses when those blocks end. If nobody listens there is none, and `join` takes that None too. The default
    transport reaches this user's processes on this machine.
    """
    transport = _checked(transport)
    blocks = heard_blocks()
    if not blocks:
        return None
    destinations, own = list[Destination](), list[Block]()
    for block in blocks:
        link = _link_of(block)
        # A job passes its own ticket on, so that the next one is heard after this one has ended.
        if link and link.transport._route() == transport._route() and len(destinations) < MAX_DESTINATIONS - 1:
            link.catch_up()  # so that home hears the cause before the effect
            destinations += [link.destination] if link.stop or not link.broken else []
        else:
            own.append(block)
    if own:
        try:
            home = transport._home()
        except OSError as error:
            report_dropped(WORKER, 1, f"a whole job goes unheard: no socket could be made ({type(error).__name__})")
        else:
            path = home.invitation_for(longest_lived(own), transport._masking).path
            home.serve()
            destinations.append(Destination(transport._kind, home.address, path))
    return Ticket.here(destinations).to_text(transport._ticket_masking) if destinations else None


class Job:
    """What `with join(...) as job` gives."""

    def __init__(self) -> None:
        self._links: list[Link] = []
        self._began = sources.monotonic_ns()

    def flush(self) -> None:
        """Wait until the inviting blocks have heard everything so far, as leaving the block does."""
        flush_all()
        for link in self._links:
            link.catch_up()

    def _name_failure(self, error: BaseException, name: str) -> None:
        """If this exception has been reported, tell home the name under which the queue will raise it again."""
        for link in self._links if not unreported(error, self._began) else ():
            link.ask(wire.RAISED, name)


class _Joining(contextlib.ContextDecorator):
    """This is a class because `contextmanager` assigns to the job's exception, which a frozen dataclass refuses."""

    def __init__(self, ticket: str | None, transport: Transport) -> None:
        self._ticket, self._transport = ticket, transport

    def _recreate_cm(self) -> "_Joining":
        """Each call of a decorated function is a job of its own."""
        return _Joining(self._ticket, self._transport)

    def __enter__(self) -> Job:
        job = Job()
        with contextlib.ExitStack() as stack:
            if self._ticket:
                _enter(stack, self._ticket, self._transport, job._links)
            self._stack = stack.pop_all()
        return job

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def join(ticket: str | None, transport: Transport | None = None) -> _Joining:
    """A `with` block whose events go to the blocks that issued `ticket`, and whose work their guards can stop.

    Leaving it waits until they have heard everything. If they cannot be reached, or the ticket is no good, the work
    goes on unheard, and `events_dropped` says so.
    """
    return _Joining(ticket, _checked(transport))


def heard_blocks() -> tuple[Block, ...]:
    return tuple(block for block in scope_var.get().live_blocks() if block.subscriptions)


def longest_lived(blocks: Iterable[Block]) -> tuple[Block, ...]:
    """The user's own blocks while they are open, rather than those that stand for them in bound work."""
    return tuple(block.origin if block.origin.is_open else block for block in blocks)


def _enter(stack: contextlib.ExitStack, text: str, transport: Transport, links: list[Link]) -> None:
    try:
        ticket = Ticket.from_text(text)
        if any(destination.transport != transport._kind for destination in ticket.destinations):
            raise ValueError("its ticket is for another transport; pass join() the same kind as invite()")
    except ValueError as error:
        return report_dropped(WORKER, 1, f"a whole job goes unheard: {error}")
    stack.callback(flush_all)
    for destination in ticket.destinations:
        stack.callback((link := Link(transport, destination)).close)
        links.append(link)
        link.open()
        if ticket.model_span:
            link.wants |= PAID_STARTS
        _step_out_of(stack, transport._own_blocks(destination))
        stack.enter_context(register_event_listeners([Relay(link)]))
    if ticket.span:
        frame_var.set(Frame(ticket.span, lifetime := Lifetime(), live_frame()))
        stack.callback(setattr, lifetime, "is_open", False)
        stack.callback(seat_var.set, seat_var.get())
        seat_var.set(stand_in(ticket.span, *ticket.model_span) if ticket.model_span else None)


def _step_out_of(stack: contextlib.ExitStack, invited: tuple[Block, ...]) -> None:
    """Leave the ticket's blocks if they are open here too, or a process that joins its own ticket is heard twice."""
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
