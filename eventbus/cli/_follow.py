"""The events of files that are still being written."""

import os
import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from eventbus import Event
from eventbus._files.format import NoEventsError
from eventbus._files.lines import CHUNK_BYTES
from eventbus._files.reading import name_of, parse_events
from eventbus.cli._inputs import distinct_paths

_POLL_SECONDS = 0.1


def follow_all(arguments: list[str]) -> Iterator[Event]:
    """Ends only when every input is a pipe that has closed."""
    paths = distinct_paths(arguments)
    arrivals: queue.Queue[Event | Exception | None] = queue.Queue(1000)

    def pump(path: str) -> None:
        try:
            for event in _follow(path):
                arrivals.put(event)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    for path in paths:
        threading.Thread(target=pump, args=[path], daemon=True).start()
    remaining = len(paths)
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


def _follow(path: str) -> Iterator[Event]:
    while True:
        is_pipe = path == "-" or not os.path.isfile(path)
        # Unbuffered, because a thread that waits inside a buffered read would abort the interpreter's exit.
        with open(sys.stdin.fileno() if path == "-" else path, "rb", buffering=0, closefd=path != "-") as file:
            try:
                yield from parse_events(_growing(file.fileno(), None if is_pipe else path), name_of(path), live=True)
            except NoEventsError:
                if is_pipe:
                    raise
        if is_pipe:
            return


def _growing(descriptor: int, path: str | None) -> Iterator[bytes]:
    """Ends when a pipe closes, or when the file at `path` is emptied or rotated."""
    while True:
        is_last_pass = path is None or _is_replaced(descriptor, path)
        while chunk := os.read(descriptor, CHUNK_BYTES):
            yield chunk
        if is_last_pass:
            return
        time.sleep(_POLL_SECONDS)


def _is_replaced(descriptor: int, path: str) -> bool:
    with suppress(FileNotFoundError):  # the new file is yet to come
        now = os.stat(path)
        return not os.path.samestat(now, os.fstat(descriptor)) or now.st_size < os.lseek(descriptor, 0, os.SEEK_CUR)
    return False
