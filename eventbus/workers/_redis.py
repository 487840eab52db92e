"""The transport for other machines. Each inviting process reads one Redis stream, and each job one list."""

import atexit
import contextlib
import queue
import secrets
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from eventbus import MASKED, MaskingPolicy
from eventbus._core.scope import Block
from eventbus._masking.policy import check_masking
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.optional import require
from eventbus._support.redis import address_of, check_client, impatient_twin, login_of
from eventbus.workers import _wire as wire
from eventbus.workers._home import MARKER_SECONDS, Home, start_thread
from eventbus.workers._invitation import Invitation
from eventbus.workers._session import Session
from eventbus.workers._ticket import Destination
from eventbus.workers._transport import Line, Transport
from eventbus.workers._wire import Batch, Item, News

if TYPE_CHECKING:
    from redis import Redis

_TICKET, _INBOX, _REPLIES = "eventbus:ticket:{}", "eventbus:home:{}", "eventbus:job:{}"
_TIMEOUT_SECONDS = 2.0
_BLOCK_SECONDS = 0.5
# Every key but a marker expires this long after its last use, and home renews its tickets well before that.
_KEY_SECONDS = 30
_RENEW_SECONDS = 5.0
_MAX_BATCHES = 100_000
#: A job that says nothing for this long is taken for dead. A live one speaks every two seconds.
_SILENCE_SECONDS = 10.0
_OPEN = b"{}"

_servers: dict[object, "_Server"] = {}
_lock = new_lock()


class RedisTransport(Transport):
    """Carries events over the Redis that `client` talks to. Redis stores them, so `masking` applies."""

    _kind = "redis"

    def __init__(self, client: "Redis", masking: MaskingPolicy = MASKED) -> None:
        check_client(client, "RedisTransport")
        super().__init__(check_masking(masking))
        key = address_of(client), login_of(client)
        self._server = _servers.get(key) or _servers.setdefault(key, _Server(client))

    def _home(self) -> Home:
        with _lock:
            if self._server.home is None:
                self._server.home = _RedisHome(self._server)
            return self._server.home

    def _own_blocks(self, destination: Destination) -> tuple[Block, ...]:
        return self._server.home.blocks_of(destination.secret) if self._server.home else ()

    def _connect(self, destination: Destination, job: str) -> Line:
        return _RedisLine(self._server, destination, job)

    def _route(self) -> object:
        return self._server


class _Server:
    """What this process's transports to one Redis share."""

    def __init__(self, client: Any) -> None:
        self.home: _RedisHome | None = None
        self._client = impatient_twin(client, _TIMEOUT_SECONDS)
        self._error = require("redis", "redis", "RedisTransport").RedisError
        self._failed_at = -_TIMEOUT_SECONDS

    @property
    def has_just_failed(self) -> bool:
        return time.monotonic() - self._failed_at < _TIMEOUT_SECONDS

    def run(self, *commands: tuple[object, ...]) -> list[Any]:
        """Run the commands in one round trip. Raises `ConnectionError`."""
        try:
            pipeline = self._client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            answers: list[Any] = pipeline.execute()
        except (self._error, OSError) as error:
            self._failed_at = time.monotonic()
            raise ConnectionError(f"Redis failed: {type(error).__name__}") from None
        self._failed_at = -_TIMEOUT_SECONDS
        return answers

    def try_to(self, *commands: tuple[object, ...]) -> None:
        """Run commands whose failure does no harm, since they are repeated later or their keys expire."""
        if commands and not self.has_just_failed:
            with contextlib.suppress(ConnectionError):
                self.run(*commands)


@after_fork
def _disown() -> None:
    for server in _servers.values():
        server.home = None


@atexit.register
def _leave() -> None:
    for server in list(_servers.values()):
        if server.home:
            server.home.leave()


class _RedisHome(Home):
    def __init__(self, server: _Server) -> None:
        super().__init__()
        self.address = secrets.token_hex(16)
        self._server = server
        self._inboxes: dict[str, queue.SimpleQueue[Batch]] = {}
        # The sessions of jobs that fell silent. A worker that holds the GIL seems dead, and may come back.
        self._silent: Bounded[Session] = Bounded(limit=100)
        # The reply lists of jobs that left without reading them, each with the time at which to delete it.
        self._unread_lists: deque[tuple[float, str]] = deque()
        self._is_needed = threading.Event()
        # This lock keeps a renewal of the tickets from overwriting a later withdrawal.
        self._list_lock = new_lock()

    def leave(self) -> None:
        """Withdraw every ticket at exit, so that jobs which are still queued do not wait for this process."""
        self.clear_lapsed()
        self._withdraw({secret: invitation.stop() for secret, invitation in self._invitations.copy().items()})

    def _announce(self, invitations: list[Invitation]) -> None:
        self._server.try_to(*(_opening(each.secret) for each in invitations))
        self._is_needed.set()

    def _withdraw(self, markers: dict[str, News]) -> None:
        commands = [
            ("SET", key, wire.encode(News(lapsed=True) | stop), "EX", MARKER_SECONDS) if stop else ("DEL", key)
            for key, stop in zip(map(_TICKET.format, markers), markers.values(), strict=True)
        ]
        with self._list_lock:
            self._server.try_to(*commands)

    def _listen(self) -> None:
        inbox, renew_at, needed_at = _INBOX.format(self.address), 0.0, time.monotonic()
        read: list[bytes] = []
        while True:
            self._is_needed.clear()
            if self._invitations or self._inboxes:
                needed_at = time.monotonic()
            elif time.monotonic() - needed_at > wire.PATIENCE_SECONDS:  # no job is still on its way
                self._is_needed.wait()
                continue
            try:
                if time.monotonic() >= renew_at:
                    self._renew()
                    renew_at = time.monotonic() + _RENEW_SECONDS
                # What has been read is deleted, so reading from the start holds across a restart of Redis.
                reading = ("XREAD", "COUNT", 100, "BLOCK", int(_BLOCK_SECONDS * 1000), "STREAMS", inbox, 0)
                clearing: list[tuple[object, ...]] = [("XDEL", inbox, *read)] if read else []
                while self._unread_lists and self._unread_lists[0][0] < time.monotonic():
                    clearing.append(("DEL", self._unread_lists.popleft()[1]))
                entries = _entries(self._server.run(*clearing, reading)[-1])
            except ConnectionError:
                renew_at = 0.0  # Redis may come back without the tickets
                time.sleep(0.1)
                continue
            read = [entry_id for entry_id, _ in entries]
            for _, fields in entries:
                self._sort(fields.get(b"batch", b""))

    def _renew(self) -> None:
        with self._list_lock:
            self._server.run(*map(_opening, self._invitations.copy()))

    def _sort(self, message: bytes) -> None:
        try:
            batch = Batch.from_bytes(message)
        except ValueError as error:
            return self.refuse(error)
        if batch.items[-1:] == [list(Item(wire.BYE, False))]:
            self._unread_lists.append((time.monotonic() + 1, _REPLIES.format(batch.job)))
        # The key includes the ticket, so that a message with another ticket cannot pass for this job's.
        key = f"{batch.job} {batch.ticket}"
        with self._lock:
            is_new = key not in self._inboxes
            self._inboxes.setdefault(key, queue.SimpleQueue()).put(batch)
        try:
            if is_new:
                start_thread(self._converse, key, _REPLIES.format(batch.job))
        except RuntimeError:  # out of threads; the job says that it went unheard
            del self._inboxes[key]

    def _converse(self, key: str, replies: str) -> None:
        def send(news: News) -> None:
            message = wire.encode_news(news)
            with contextlib.suppress(ConnectionError):  # the job asks again, or gives up and says so
                self._server.run(("RPUSH", replies, message), ("LTRIM", replies, -1000, -1), _expire(replies))

        inbox = self._inboxes[key]
        with self._lock:
            session = self.resume(self._silent.pop(key)) if key in self._silent else None
        try:
            while not (session and session.is_over):
                batch = inbox.get(timeout=_SILENCE_SECONDS)
                if (session := session or self.begin(batch, send)) is None:
                    break
                session.hear(batch)
        except queue.Empty:
            pass
        finally:
            if session:
                self.finish(session)
            with self._lock:
                del self._inboxes[key]
                if session and not session.is_over:
                    self._silent.add(key, session)


def _opening(secret: str) -> tuple[object, ...]:
    return "SET", _TICKET.format(secret), _OPEN, "EX", _KEY_SECONDS


def _expire(key: str) -> tuple[object, ...]:
    return "EXPIRE", key, _KEY_SECONDS


def _entries(answer: Any) -> list[tuple[bytes, dict[bytes, bytes]]]:
    """The entries of the one stream that was read. redis-py nests them differently for each protocol."""
    if not answer:
        return []
    entries = next(iter(answer.values())) if isinstance(answer, dict) else answer[0][1]
    return list(entries[0] if entries and isinstance(entries[0], list) else entries)


class _RedisLine:
    poll_seconds = 0.1

    def __init__(self, server: _Server, destination: Destination, job: str) -> None:
        self._server = server
        self._tickets = list(map(_TICKET.format, wire.secrets_in(destination.secret)))
        self._inbox, self._replies = _INBOX.format(destination.home), _REPLIES.format(job)

    def greeting(self) -> News | None:
        if self._server.has_just_failed:  # so that each job of a queue does not wait in turn
            raise ConnectionError("Redis failed a moment ago")
        found = next(filter(None, self._server.run(("MGET", *self._tickets))[0]), None)
        return News(lapsed=True) if found is None else wire.decode_news(found) or None

    def exchange(self, outgoing: list[bytes], wait_seconds: float) -> list[bytes]:
        commands: list[tuple[object, ...]] = [
            ("XADD", self._inbox, "MAXLEN", "~", _MAX_BATCHES, "*", "batch", message) for message in outgoing
        ]
        commands += [_expire(self._inbox)] if outgoing else []
        if wait_seconds:
            popped = self._server.run(*commands, ("BLPOP", self._replies, min(wait_seconds, _BLOCK_SECONDS)))[-1]
            return [popped[1]] if popped else []
        return list(self._server.run(*commands, ("LPOP", self._replies, 100))[-1] or ())

    def close(self) -> None:
        """There is nothing to close: the job's reply list is empty by now, or expires."""
