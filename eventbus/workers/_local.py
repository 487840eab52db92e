"""The default transport: a socket in a folder that only this user can enter. It stores nothing."""

import contextlib
import os
import re
import select
import shutil
import socket
import tempfile
import time
from multiprocessing.util import Finalize

from eventbus import UNMASKED
from eventbus._core.scope import Block
from eventbus._support.fork import WeakBag, after_fork, new_lock
from eventbus.workers import _messages as messages
from eventbus.workers._home import Home, Line, Transport, start_thread
from eventbus.workers._messages import Batch, Destination, News
from eventbus.workers._session import Session

_READ_BYTES = 1 << 16
# A socket's path can have about a hundred bytes.
_MAX_FOLDER_BYTES = 60
_HOME_PATH = re.compile(r"/eventbus-\w+/home\Z")
_sockets: WeakBag[socket.socket] = WeakBag()
_homes: list["LocalHome"] = []
_lock = new_lock()


class LocalTransport(Transport):
    _kind = "local"

    def _home(self) -> "LocalHome":
        with _lock:
            if not _homes:
                _homes.append(LocalHome())
            return _homes[0]

    def _own_blocks(self, destination: Destination) -> tuple[Block, ...]:
        return _homes[0].blocks_of(destination.secret) if _homes else ()

    def _connect(self, destination: Destination, job: str) -> Line:
        return LocalLine(destination.home)

    def _route(self) -> object:
        return self._kind


LOCAL = LocalTransport(UNMASKED)


def _new_socket() -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("this system has no Unix sockets")
    _sockets.add(made := socket.socket(socket.AF_UNIX))
    return made


@after_fork
def _disown() -> None:
    """Close inherited sockets: while a forked child holds one, its other end cannot tell that the parent died."""
    _homes.clear()
    for inherited in _sockets.members():
        if (descriptor := inherited.detach()) >= 0:
            os.close(descriptor)


class LocalHome(Home):
    def __init__(self) -> None:
        super().__init__()
        self._server = _new_socket()
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="eventbus-", dir=None if is_short else "/tmp")
        # Unlike an exit handler, a Finalize also runs in a multiprocessing child, and never in a fork of this process.
        Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
        self.address = os.path.join(folder, "home")
        self._server.bind(self.address)
        self._server.listen(socket.SOMAXCONN)

    def _listen(self) -> None:
        self._server.settimeout(messages.PULSE_SECONDS)
        pulsed_at = time.monotonic()
        while True:
            try:
                connection, _ = self._server.accept()
                _sockets.add(connection)
                start_thread(self._converse, connection)
            except TimeoutError:
                pass
            except (OSError, RuntimeError):  # out of descriptors or threads; the job says that it went unheard
                time.sleep(0.1)
            if time.monotonic() - pulsed_at >= messages.PULSE_SECONDS:
                pulsed_at = time.monotonic()
                for session in self.sessions_kept_waiting():
                    session.send(News(keep_waiting=True))

    def _converse(self, connection: socket.socket) -> None:
        def send(news: News) -> None:
            with contextlib.suppress(OSError):  # a job that has gone, or that reads nothing, needs no answer
                connection.send(messages.encode_news(news) + b"\n", socket.MSG_DONTWAIT)

        session: Session | None = None
        with connection, connection.makefile("rb", _READ_BYTES) as lines:
            connection.settimeout(messages.PATIENCE_SECONDS)
            try:
                while message := lines.readline(messages.MAX_MESSAGE_BYTES + 1):
                    if not message.endswith(b"\n") and len(message) <= messages.MAX_MESSAGE_BYTES:
                        break  # the job died while it was writing this message
                    batch = Batch.from_bytes(message)
                    if session is None:
                        connection.settimeout(None)
                        if (session := self.begin(batch, send)) is None:
                            break
                    session.hear(batch)
                    if session.is_over:
                        break
            except OSError:
                pass  # a broken connection means the same as a closed one
            except Exception as error:
                self.refuse(error, session)
            finally:
                if session:
                    self.finish(session)


class LocalLine:
    poll_seconds = 0.01

    def __init__(self, path: str) -> None:
        # A ticket may come from a remote client, which must not aim this process at some other program's socket.
        if not _HOME_PATH.search(path):
            raise OSError("that is not the address of a home")
        self._socket = _new_socket()
        try:
            self._socket.settimeout(messages.PATIENCE_SECONDS)
            self._socket.connect(path)
        except (OSError, ValueError) as error:
            self._socket.close()
            raise OSError("nobody is at that address") from error
        self._socket.setblocking(False)
        self._poll = select.poll()
        self._unsent, self._unread = bytearray(), b""

    def greeting(self) -> News | None:
        return None

    def exchange(self, outgoing: list[bytes], wait_seconds: float) -> list[bytes]:
        for message in outgoing:
            self._unsent += message + b"\n"
        try:
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except (BlockingIOError, BrokenPipeError):
            pass  # if home has gone, what it sent before that must still be read
        if wait_seconds:
            self._poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
            self._poll.poll(wait_seconds * 1000)
        try:
            if not (data := self._socket.recv(_READ_BYTES)):
                raise ConnectionResetError
        except BlockingIOError:
            return []
        *received, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > messages.MAX_MESSAGE_BYTES:
            raise ConnectionAbortedError
        return received

    def close(self) -> None:
        self._socket.close()
