"""The default transport: a socket in a folder that only this user can enter. It stores nothing."""

import _thread
import contextlib
import os
import re
import select
import shutil
import socket
import tempfile
import time
import weakref
from collections.abc import Iterator
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, cast

from eventbus import UNMASKED
from eventbus._support.encoding import to_json
from eventbus._support.fork import after_fork, identity_of, new_lock, start_thread
from eventbus.workers import _messages as messages
from eventbus.workers._home import Home, Line, Transport
from eventbus.workers._messages import Batch, Destination, News

_READ_BYTES = 1 << 16
# A socket's path can have about a hundred bytes.
_MAX_FOLDER_BYTES = 78
_HOME_PATH = re.compile(r"/eventbus-\w+/home\Z")
# Each with its inode, by which we know whether its descriptor is still ours.
_sockets: "weakref.WeakKeyDictionary[socket.socket, object]" = weakref.WeakKeyDictionary()
_lock = new_lock()


class LocalTransport(Transport):
    _kind = _route = "local"
    #: Where a home makes its folder, if not in the system's place for temporary files.
    parent_folder: str | None = None

    def _home(self) -> Home:
        (home := cast(LocalHome, super()._home())).open_socket()
        return home

    def _new_home(self) -> Home:
        return LocalHome()

    def _connect(self, destination: Destination, job: str) -> Line:
        return LocalLine(destination.home)


LOCAL = LocalTransport(UNMASKED)


def _new_socket(kind: type[socket.socket] | None = None, descriptor: int | None = None) -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise OSError("this system has no Unix sockets")
    made = (kind or socket.socket)(socket.AF_UNIX, fileno=descriptor)
    _sockets[made] = identity_of(made.fileno())
    return made


def _checked(ours: socket.socket) -> socket.socket:
    """A daemon closes all descriptors, and may have given this number to a file of its own. Then let go of it."""
    if (found := identity_of(ours.fileno())) and found == _sockets.get(ours):
        return ours
    ours.detach()
    raise ConnectionAbortedError


def _close(ours: socket.socket) -> None:
    with contextlib.suppress(OSError):
        os.close(_checked(ours).detach())


@after_fork
def _disown() -> None:
    """Close inherited sockets: while a forked child holds one, its other end cannot tell that the parent died."""
    for inherited in list(_sockets):
        _close(inherited)


class LocalHome(Home):
    def __init__(self) -> None:
        super().__init__()
        # gevent may patch these later, and its own would not work in the thread that listens.
        self._socket_class, self._start = socket.socket, _thread.start_new_thread
        self._new_poll: Any = getattr(select, "poll", None)
        self._server = _new_socket()
        _close(self._server)
        parent = LocalTransport.parent_folder or tempfile.gettempdir()
        is_short = len(os.fsencode(parent)) <= _MAX_FOLDER_BYTES
        folder = tempfile.mkdtemp(prefix="eventbus-", dir=parent if is_short else "/tmp")
        # Unlike an exit handler, a Finalize also runs in a multiprocessing child, and never in a fork of this process.
        Finalize(None, shutil.rmtree, (folder, True), exitpriority=-100)
        self.address = os.path.join(folder, "home")

    def open_socket(self) -> socket.socket:
        """Return the socket on which jobs connect. It is made anew if the program has closed it."""
        with _lock:
            with contextlib.suppress(ConnectionAbortedError):
                return _checked(self._server)
            self._server = server = _new_socket(self._socket_class)
            Path(self.address).unlink(missing_ok=True)
            server.bind(self.address)
            server.listen(socket.SOMAXCONN)
            server.setblocking(False)
            return server

    def _listen(self) -> None:
        while True:
            try:
                (poll := self._new_poll()).register(self.open_socket(), select.POLLIN)
                poll.poll(messages.PULSE_SECONDS * 1000)
                connection = _new_socket(self._socket_class, self.open_socket().accept()[0].detach())
                start_thread(self._converse, connection, start=self._start)
            except BlockingIOError:
                pass
            except (OSError, RuntimeError):  # out of descriptors or threads; the job says that it went unheard
                time.sleep(0.1)
            self.pulse()

    def _converse(self, connection: socket.socket) -> None:
        def send(news: News) -> None:
            with contextlib.suppress(OSError):  # a job that has gone, or that reads nothing, needs no answer
                _checked(connection).send(to_json(news) + b"\n", socket.MSG_DONTWAIT)

        try:
            self.converse(_batches_from(connection), send)
        finally:
            _close(connection)


def _batches_from(connection: socket.socket) -> Iterator[Batch]:
    # A broken connection means the same as a closed one.
    with contextlib.suppress(OSError), connection.makefile("rb", _READ_BYTES) as lines:
        connection.settimeout(messages.PATIENCE_SECONDS)  # for the first batch only
        while _checked(connection) and (message := lines.readline(messages.MAX_MESSAGE_BYTES + 1)):
            if not message.endswith(b"\n") and len(message) <= messages.MAX_MESSAGE_BYTES:
                break  # the job died while it was writing this message
            if connection.gettimeout():
                connection.settimeout(None)
            yield Batch.from_bytes(message)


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
            _close(self._socket)
            raise OSError("nobody is at that address") from error
        self._socket.setblocking(False)
        self._poll = select.poll()
        self._unsent, self._unread = bytearray(), b""
        self.greeting = News()

    def exchange(self, outgoing: list[bytes], wait_seconds: float) -> list[bytes]:
        _checked(self._socket)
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
            if not (data := _checked(self._socket).recv(_READ_BYTES)):
                raise ConnectionResetError
        except BlockingIOError:
            return []
        *received, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > messages.MAX_MESSAGE_BYTES:
            raise ConnectionAbortedError
        return received

    def close(self) -> None:
        _close(self._socket)
