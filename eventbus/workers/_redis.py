"""The transport for other machines. Each inviting process reads one Redis stream, and each job one list."""

import atexit
import contextlib
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from eventbus import MASKED, MaskingPolicy
from eventbus._records.masking.policy import check_masking
from eventbus._support.bounded import Bounded
from eventbus._support.encoding import to_json
from eventbus._support.fork import new_lock, start_thread
from eventbus._support.patches import require
from eventbus._support.redis import address_of, check_client, impatient_twin, login_of
from eventbus.workers import _messages as messages
from eventbus.workers._home import MARKER_SECONDS, Home, Line, Transport, homes
from eventbus.workers._messages import Batch, Destination, News
from eventbus.workers._session import Invitation, Session

if TYPE_CHECKING:
    from redis import Redis

_TICKET, _INBOX, _REPLIES = "eventbus:ticket:{}", "eventbus:home:{}", "eventbus:job:{}"
# While this key exists, Redis has all of a home's tickets. Without it, a missing ticket may have been flushed away.
_COMPLETE = "eventbus:complete:{}"
_TIMEOUT_SECONDS = 2.0
_BLOCK_SECONDS = 0.5
# Every key but a marker expires this long after its last use, and home renews its tickets well before that.
_KEY_SECONDS = 30
_RENEW_SECONDS = 5.0
_MAX_BATCHES, _MAX_REPLIES = 100_000, 10_000
#: A job that says nothing for this long is taken for dead. A live one speaks every two seconds.
_SILENCE_SECONDS = 10.0
_OPEN = b"{}"
_BYE_WITHOUT_WAITING = [messages.BYE, False]

_servers: dict[object, "_Server"] = {}


class RedisTransport(Transport):
    """Carries events over the Redis that `client` talks to. Redis stores them, so `masking` applies."""

    _kind = "redis"

    def __init__(self, client: "Redis", masking: MaskingPolicy = MASKED) -> None:
        check_client(client, "RedisTransport")
        super().__init__(check_masking(masking))
        key = address_of(client), login_of(client)
        self._server = self._route = _servers.get(key) or _servers.setdefault(key, _Server(client))

    def _new_home(self) -> Home:
        return _RedisHome(self._server)

    def _connect(self, destination: Destination, job: str) -> Line:
        return _RedisLine(self._server, destination, job)


class _Server:
    """What this process's transports to one Redis share."""

    def __init__(self, client: Any) -> None:
        self._client = impatient_twin(client, _TIMEOUT_SECONDS)
        self._error = require("redis", "redis", "RedisTransport").RedisError
        self._failed_at = -_TIMEOUT_SECONDS
        #: The homes that a job here has asked in vain about a missing ticket, so that later jobs need not wait too.
        self.asked_in_vain: Bounded[bool] = Bounded(limit=1000)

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

    def try_to(self, *commands: tuple[object, ...]) -> bool:
        """Run commands that are repeated later, or whose keys expire. Returns whether they ran."""
        if commands and not self.has_just_failed:
            with contextlib.suppress(ConnectionError):
                self.run(*commands)
                return True
        return False


@atexit.register
def _leave() -> None:
    for home in list(homes.values()):
        if isinstance(home, _RedisHome):
            home.leave()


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
        self._renew_at = 0.0
        self._is_needed = threading.Event()
        # This lock keeps a renewal of the tickets from overwriting a later withdrawal.
        self._list_lock = new_lock()

    def leave(self) -> None:
        """Withdraw every ticket at exit, so that jobs which are still queued do not wait for this process."""
        self.clear_lapsed()
        self._withdraw({secret: invitation.stop() for secret, invitation in self._invitations.copy().items()})
        self._server.try_to(self._completion())

    def _announce(self, invitations: list[Invitation]) -> None:
        if not self._server.try_to(*(_opening(each.secret) for each in invitations)):
            self.is_cut_off, self._renew_at = True, 0.0
        self._is_needed.set()

    def _withdraw(self, markers: dict[str, News]) -> None:
        commands = [
            ("SET", key, to_json(News(lapsed=True) | stop), "EX", MARKER_SECONDS) if stop else ("DEL", key)
            for key, stop in zip(map(_TICKET.format, markers), markers.values(), strict=True)
        ]
        with self._list_lock:
            self._server.try_to(*commands)

    def _listen(self) -> None:
        inbox, needed_at = _INBOX.format(self.address), time.monotonic()
        read: list[bytes] = []
        while True:
            self._is_needed.clear()
            if self._invitations or self._inboxes:
                needed_at = time.monotonic()
            elif time.monotonic() - needed_at > messages.PATIENCE_SECONDS:  # no job is still on its way
                self._is_needed.wait()
                continue
            try:
                if time.monotonic() >= self._renew_at:
                    self._renew()
                # What has been read is deleted, so reading from the start holds across a restart of Redis.
                reading = ("XREAD", "COUNT", 100, "BLOCK", int(_BLOCK_SECONDS * 1000), "STREAMS", inbox, 0)
                clearing: list[tuple[object, ...]] = [("XDEL", inbox, *read)] if read else []
                while self._unread_lists and self._unread_lists[0][0] < time.monotonic():
                    clearing.append(("DEL", self._unread_lists.popleft()[1]))
                entries = _entries(self._server.run(*clearing, reading)[-1])
            except ConnectionError:
                self.is_cut_off, self._renew_at = True, 0.0  # Redis may come back without the tickets
                time.sleep(0.1)
                continue
            read = [entry_id for entry_id, _ in entries]
            for _, fields in entries:
                try:
                    self._sort(Batch.from_bytes(fields.get(b"batch", b"")))
                except Exception as error:  # this thread reads for every job, so no message may end it
                    self.refuse(error)
            self.pulse()

    def _renew(self) -> None:
        self._renew_at = time.monotonic() + _RENEW_SECONDS
        with self._list_lock:
            self._server.run(*map(_opening, self._invitations.copy()), self._completion())
        self.is_cut_off = not self._renew_at

    def _completion(self) -> tuple[object, ...]:
        return "SET", _COMPLETE.format(self.address), 1, "EX", MARKER_SECONDS

    def _sort(self, batch: Batch) -> None:
        if batch.items and isinstance(last := batch.items[-1], list) and last[:2] == _BYE_WITHOUT_WAITING:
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
            adding, trimming = ("RPUSH", replies, to_json(news)), ("LTRIM", replies, -_MAX_REPLIES, -1)
            with contextlib.suppress(ConnectionError):  # the job asks again, or gives up and says so
                self._server.run(adding, trimming, _expire(replies))

        with self._lock:
            session = self._silent.pop(key, None)
        try:
            session = self.converse(_batches_from(self._inboxes[key]), send, session)
        finally:
            with self._lock:
                del self._inboxes[key]
                if session and not session.is_over:
                    self._silent.add(key, session)


def _batches_from(inbox: queue.SimpleQueue[Batch]) -> Iterator[Batch]:
    """They end once the job has been silent for too long."""
    heard_at = time.monotonic()
    while True:
        try:
            yield inbox.get(timeout=_BLOCK_SECONDS)
            heard_at = time.monotonic()
        except queue.Empty:
            if time.monotonic() - heard_at >= _SILENCE_SECONDS and inbox.empty():
                return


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
        self._home = destination.home
        self._inbox, self._replies = _INBOX.format(self._home), _REPLIES.format(job)
        if server.has_just_failed:  # so that each job of a queue does not wait in turn
            raise ConnectionError("Redis failed a moment ago")
        keys = map(_TICKET.format, messages.secrets_in(destination.secret))
        is_complete, *tickets = server.run(("MGET", _COMPLETE.format(self._home), *keys))[0]
        found = next(filter(None, tickets), None)
        self.greeting: News = messages.decode(found) if found else News(lapsed=bool(is_complete))
        # If Redis has lost its data, only home can say whether the ticket is good.
        self._is_in_doubt = not (found or is_complete)
        if self._is_in_doubt and self._home in server.asked_in_vain:
            raise ConnectionError("Redis has no trace of the home")

    def exchange(self, outgoing: list[bytes], wait_seconds: float) -> list[bytes]:
        commands: list[tuple[object, ...]] = [
            ("XADD", self._inbox, "MAXLEN", "~", _MAX_BATCHES, "*", "batch", message) for message in outgoing
        ]
        commands += [_expire(self._inbox)] if outgoing else []
        if wait_seconds:
            popped = self._server.run(*commands, ("BLPOP", self._replies, min(wait_seconds, _BLOCK_SECONDS)))[-1]
            self._is_in_doubt = self._is_in_doubt and not popped
            return [popped[1]] if popped else []
        return list(self._server.run(*commands, ("LPOP", self._replies, 100))[-1] or ())

    def close(self) -> None:
        if self._is_in_doubt:
            self._server.asked_in_vain.add(self._home, True)
