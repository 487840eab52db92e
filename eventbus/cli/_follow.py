"""The events of files that are still being written."""

import io
import os
import queue
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from eventbus import Event
from eventbus.cli._status import say
from eventbus.recording._inputs import distinct_paths
from eventbus.recording._lines import CHUNK_BYTES, NoEventsError
from eventbus.recording._reading import name_of, parse_events
from eventbus.recording._rotated import identity_of, in_sets, members_of, split_name

_POLL_SECONDS = 0.1
# A writer that looked at the path just before a rotation still appends one line to the old file.
_LATE_WRITE_SECONDS = 0.5


def follow_all(arguments: list[str]) -> Iterator[Event]:
    """Ends only when every input is a pipe that has closed."""
    starts: dict[str, str] = {}
    for members in in_sets(distinct_paths(arguments)).values():
        is_set = not split_name(members[-1])[1]
        starts |= {members[-1]: members[0]} if is_set else {path: path for path in members}
    arrivals: queue.Queue[Event | Exception | None] = queue.Queue(1000)

    def pump(path: str) -> None:
        try:
            for event in _follow(path, starts[path]):
                arrivals.put(event)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    for path in starts:
        threading.Thread(target=pump, args=[path], daemon=True).start()
    remaining = len(starts)
    while remaining:
        try:
            arrival = arrivals.get(timeout=1)  # without a timeout, Windows holds Ctrl-C back
        except queue.Empty:
            continue
        if isinstance(arrival, Exception):
            raise arrival
        if arrival is None:
            remaining -= 1
        else:
            yield arrival


def _follow(path: str, oldest: str) -> Iterator[Event]:
    """From `oldest`, through each newer file of its rotated set, to whatever is at `path`."""
    # Unbuffered, because a thread that waits inside a buffered read would abort the interpreter's exit.
    file = io.FileIO(sys.stdin.fileno() if path == "-" else oldest, closefd=path != "-")
    is_pipe = path == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    while True:
        with file:
            try:
                yield from parse_events(_growing(file.fileno(), None if is_pipe else path), name_of(path), live=True)
            except NoEventsError:
                if is_pipe:
                    raise
            if is_pipe:
                return
            newer = _open_newer(file.fileno(), path)
        file = newer


def _open_newer(descriptor: int, path: str) -> io.FileIO:
    """The set may have rotated several times since the open file was its newest."""
    ours = os.fstat(descriptor)
    while True:
        members = members_of(path)
        names, identities = list(members), list(members.values())
        with suppress(FileNotFoundError):
            if identity_of(ours) in identities:
                newer = names[identities.index(identity_of(ours)) + 1 :]
            else:
                newer = [name for name in names if os.stat(name).st_mtime_ns >= ours.st_mtime_ns]
            file = io.FileIO(newer[0] if newer else path)
            if members_of(path) == members:
                if len(newer) > 1 and identity_of(ours) not in identities:
                    say(f"warning: {path} rotates faster than it is read, so events may be missing here")
                return file
            file.close()
            continue
        time.sleep(_POLL_SECONDS)


def _growing(descriptor: int, path: str | None) -> Iterator[bytes]:
    """Ends when a pipe closes, or when the file at `path` is emptied or rotated."""
    while True:
        if path and os.fstat(descriptor).st_size < os.lseek(descriptor, 0, os.SEEK_CUR):
            return
        is_last_pass = path is None or _is_replaced(descriptor, path)
        if path and is_last_pass:
            age = time.time() - os.fstat(descriptor).st_mtime
            time.sleep(min(max(_LATE_WRITE_SECONDS - age, 0), _LATE_WRITE_SECONDS))
        while chunk := os.read(descriptor, CHUNK_BYTES):
            yield chunk
        if is_last_pass:
            return
        time.sleep(_POLL_SECONDS)


def _is_replaced(descriptor: int, path: str) -> bool:
    with suppress(FileNotFoundError):  # the new file is yet to come
        return not os.path.samestat(os.stat(path), os.fstat(descriptor))
    return False
