"""The inviting process's side of a transport: its invitations, and the jobs that report to them."""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from eventbus import MaskingPolicy, report_dropped
from eventbus._core.scope import Block
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock, start_thread
from eventbus._support.log import log_failure
from eventbus.workers import _messages as messages
from eventbus.workers._messages import Batch, Destination, News
from eventbus.workers._roster import WORKER
from eventbus.workers._session import Invitation, Session

#: How long a tripped guard goes on refusing jobs after its block has ended.
MARKER_SECONDS = 3600
_MAX_KEPT = 10_000
_TICK_SECONDS = 0.02
_IDLE_SECONDS = 0.5
#: This process's homes, by the routes of their transports.
homes: dict[object, "Home"] = {}
_homes_lock = new_lock()
after_fork(homes.clear)


class Home(ABC):
    #: What a ticket calls this home.
    address: str
    #: Whether the transport is known to be failing, so that a ticket given out now may be of no use.
    is_cut_off = False

    def __init__(self) -> None:
        self._lock = new_lock()
        self._invitations: dict[str, Invitation] = {}
        self._by_blocks: dict[tuple[object, ...], Invitation] = {}
        self._sessions: set[Session] = set()
        # Invitations whose blocks have ended. A block may close in a finalizer, so adding one takes no lock.
        self._lapsed: deque[Invitation] = deque()
        # Invitations that are kept only for a tripped guard while their outer blocks last, and since when.
        self._kept: deque[tuple[float, Invitation]] = deque()
        # By a lapsed invitation's secret: the news of its tripped guard, and until when jobs are told it.
        self._markers: Bounded[tuple[News, float]] = Bounded()
        self._has_sessions = threading.Event()
        self._is_serving = False
        self._pulse_at = 0.0

    def invitation_for(self, blocks: tuple[Block, ...], masking: MaskingPolicy) -> Invitation:
        """All tickets for the same blocks share an invitation, so that many jobs take no more room than one."""
        chain: list[Invitation] = []
        with self._lock:
            for depth in range(1, len(blocks) + 1):
                known = self._by_blocks.get(key := (masking, *blocks[:depth]))
                if known is None or known.has_lapsed:
                    known = Invitation(blocks[:depth], masking, self._lapsed.append, chain[-1].path if chain else "")
                    self._by_blocks[key] = self._invitations[known.secret] = known
                chain.append(known)
        # A ticket must not be given out before its invitation is announced, so two threads may both announce one.
        if new := [each for each in chain if not each.is_announced]:
            self._announce(new)
            for each in new:
                each.is_announced = True
        return chain[-1]

    def _secret_in(self, path: str) -> str:
        known = (each for each in messages.secrets_in(path) if each in self._invitations or each in self._markers)
        return next(known, "")

    def blocks_of(self, path: str) -> tuple[Block, ...]:
        with self._lock:
            invitation = self._invitations.get(self._secret_in(path))
        return invitation.blocks if invitation else ()

    def serve(self) -> None:
        with self._lock:
            was_serving, self._is_serving = self._is_serving, True
        if not was_serving:
            start_thread(self._listen)
            start_thread(self._keep_house)

    def converse(
        self, batches: Iterable[Batch], send: Callable[[News], None], session: Session | None = None
    ) -> Session | None:
        """Hear one job until it says goodbye or falls silent. If it has fallen silent before, it has a `session`."""
        try:
            if session:
                self._take_up(session).come_back()
            for batch in batches:
                if session := session or self._begin(batch, send):
                    session.hear(batch)
                if not session or session.is_over:
                    break
        except Exception as error:
            self.refuse(error, session)
        finally:
            if session:
                self._finish(session)
        return session

    def _begin(self, batch: Batch, send: Callable[[News], None]) -> Session | None:
        """Begin a session for a job's first batch. If its ticket has lapsed, tell the job so and return None."""
        with self._lock:
            secret = self._secret_in(batch.ticket)
            if invitation := self._invitations.get(secret):
                return self._take_up(Session(invitation, send, batch.name))
            stop, until = self._markers.get(secret, (News(), 0.0))
        send(News(lapsed=True) | (stop if time.monotonic() < until else News()))
        return None

    def _take_up(self, session: Session) -> Session:
        with self._lock:
            session.lease = session.invitation.held_by
            if session.lease:
                session.lease.hold()
            self._sessions.add(session)
            self._has_sessions.set()
        return session

    def _finish(self, session: Session) -> None:
        try:
            if not session.is_over:
                session.end_open_spans(is_lost=True)
        except Exception as error:  # a start that the job sent may be one that no end can be made of
            self.refuse(error)
        finally:
            with self._lock:
                self._sessions.discard(session)
            session.release_blocks()

    def refuse(self, error: Exception, session: Session | None = None) -> None:
        """Report a message that could not be heard. Only our own errors are known not to quote it."""
        cause = error if isinstance(error, messages.BadMessageError) else f"it caused a {type(error).__name__}"
        reason = f"a worker's message was refused: {cause}"
        if session:
            session.note_gap(1, reason)
        else:
            report_dropped(WORKER, 1, reason)

    def pulse(self) -> None:
        """Tell the jobs that are waiting that home is alive, or they would go on without its guards.

        `_listen` does this, because its thread runs no listener and so is never held up by one.
        """
        if time.monotonic() >= self._pulse_at:
            self._pulse_at = time.monotonic() + messages.PULSE_SECONDS
            for session in self._sessions.copy():
                if (session.is_hearing or session.undecided) and session.invitation.has_guards_to_ask:
                    session.send(News(keep_waiting=True))

    def _keep_house(self) -> None:
        while True:
            if self._has_sessions.wait(_IDLE_SECONDS):
                time.sleep(_TICK_SECONDS)
            try:
                self.clear_lapsed()
                self._push_news()
            except Exception as error:  # a user's guard failed, and the other jobs must still be served
                log_failure("Could not tell a worker of its guards. This is logged once.", error=error, once=True)

    def _push_news(self) -> None:
        with self._lock:
            if not (sessions := list(self._sessions)):
                self._has_sessions.clear()
        for session in sessions:
            session.push_news()

    def clear_lapsed(self) -> None:
        gone: dict[str, News] = {}
        for invitation in self._no_longer_needed():
            with self._lock:  # an invitation can lapse while `invitation_for` is still adding it
                if invitation.secret not in self._invitations:
                    continue
            gone[invitation.secret] = stop = invitation.stop() if invitation.has_lapsed else News()
            with self._lock:
                if stop:
                    self._markers.add(invitation.secret, (stop, time.monotonic() + MARKER_SECONDS))
                self._invitations.pop(invitation.secret, None)
                if self._by_blocks.get(key := (invitation.masking, *invitation.blocks)) is invitation:
                    del self._by_blocks[key]
        self._withdraw(gone)

    def _no_longer_needed(self) -> Iterator[Invitation]:
        while self._lapsed:
            invitation = self._lapsed.popleft()
            if invitation.has_lapsed or invitation.blocks[-1].current() is None:
                yield invitation
            else:
                self._kept.append((time.monotonic(), invitation))
        while self._kept and (len(self._kept) > _MAX_KEPT or time.monotonic() - self._kept[0][0] > MARKER_SECONDS):
            yield self._kept.popleft()[1]

    @abstractmethod
    def _listen(self) -> None:
        """Take jobs' messages for ever, and `pulse` at least every `PULSE_SECONDS`."""

    def _announce(self, invitations: list[Invitation]) -> None:
        """Make new invitations known, if the transport keeps a list."""

    def _withdraw(self, markers: dict[str, News]) -> None:
        """Take these secrets off the transport's list. A secret with news of a tripped guard leaves a marker."""


class Line(Protocol):
    """A job's connection to its home. Its methods raise `OSError` if home cannot be reached."""

    #: How often an idle job looks for news from home.
    poll_seconds: float
    #: The news that the ticket has lapsed, if the transport knows that without asking home.
    greeting: News

    def exchange(self, outgoing: list[bytes], wait_seconds: float) -> list[bytes]:
        """Send the batches, and return home's messages, waiting about `wait_seconds` for the first."""

    def close(self) -> None: ...


class Transport(ABC):
    _kind: str
    #: Equal for transports that reach the same homes.
    _route: object

    def __init__(self, masking: MaskingPolicy) -> None:
        self._masking = masking
        # A ticket must fit in a header.
        self._ticket_masking = masking.derive(max_text=4096, max_values=200)

    def _home(self) -> Home:
        with _homes_lock:
            return homes.get(self._route) or homes.setdefault(self._route, self._new_home())

    def _own_blocks(self, destination: Destination) -> tuple[Block, ...]:
        """The blocks behind a destination, if they are this process's."""
        return home.blocks_of(destination.secret) if (home := homes.get(self._route)) else ()

    @abstractmethod
    def _new_home(self) -> Home: ...

    @abstractmethod
    def _connect(self, destination: Destination, job: str) -> Line: ...
