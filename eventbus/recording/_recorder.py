"""The listener that appends events to a file."""

import logging
import os
import weakref
from contextlib import suppress
from typing import Self

from eventbus import MASKED, Event, EventListener, MaskingPolicy, report_dropped
from eventbus._files.format import encode_line
from eventbus._files.private import open_private
from eventbus._masking.policy import check_masking
from eventbus._report.failures import FailureFilter
from eventbus._support.fork import after_fork, new_lock

logger = logging.getLogger("eventbus.recording")

_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class Recorder(EventListener):
    """Appends each event to a JSON Lines file that only its owner can read. Leaving `with` closes the file.

    With `only_on_error`, it writes only the traces that fail. Until then it holds the newest `buffer_bytes` of
    each trace in memory, for up to `max_traces` traces.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        masking: MaskingPolicy = MASKED,
        *,
        only_on_error: bool = False,
        buffer_bytes: int = 1 << 20,
        max_traces: int = 1000,
    ) -> None:
        check_masking(masking)
        for name, limit in (("buffer_bytes", buffer_bytes), ("max_traces", max_traces)):
            if not isinstance(limit, int) or limit < 1:
                raise ValueError(f"{name} must be a positive integer, not {limit!r}")
        if os.fsdecode(path).endswith(".gz"):
            raise ValueError("a Recorder writes plain text, so that a crash loses nothing; compress the file later")
        self._masking = masking
        self._filter = FailureFilter[bytes](buffer_bytes, max_traces) if only_on_error else None
        self._lock = new_lock()
        self._dropped = 0
        self._file = open_private(path, "ab")
        self._is_mid_line = _ends_mid_line(path)
        _recorders.add(self)

    @property
    def dropped(self) -> int:
        """How many events were lost. Each loss is also sent on `events_dropped`."""
        return self._dropped

    def __call__(self, event: Event) -> None:
        line = encode_line(event, self._masking)
        with self._lock:
            if self._file.closed:
                lost, reason = 1, "the recorder is closed"
            elif self._filter is None:
                lost, reason = self._write(line)
            else:
                lines, crowded_out = self._filter.offer(event, line, len(line))
                lost, reason = self._write(b"".join(lines)) if lines else (0, "")
                lost, reason = lost + crowded_out, reason or "the only_on_error buffer was full"
            self._dropped += lost
        if lost:
            report_dropped(self, lost, reason)

    def _write(self, lines: bytes) -> tuple[int, str]:
        """One appending write, which other processes' writes cannot split. Returns the lines lost, and why."""
        data = b"\n" + lines if self._is_mid_line else lines
        written = 0
        try:
            while written < len(data):
                written += os.write(self._file.fileno(), data[written:])
        except OSError as error:
            return min(data.count(b"\n", written), lines.count(b"\n")), f"the write failed: {error.strerror}"
        finally:
            if written:
                self._is_mid_line = data[written - 1] != 10
        return 0, ""

    def close(self) -> None:
        """Close the file. Events that arrive later count as dropped."""
        with self._lock:
            if self._filter:
                self._filter.clear()
            try:
                self._file.close()
            except OSError as error:  # a network file system may report a full disk only now
                logger.warning("%s may be incomplete: closing it failed: %s", self._file.name, error.strerror)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _ends_mid_line(path: str | os.PathLike[str]) -> bool:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:  # seeking fails in an empty file
            file.seek(-1, os.SEEK_END)
            if file.read(1) == b"\n":
                return False
            # Another process may be halfway through a write. Changing the file's metadata waits for that to end.
            with suppress(OSError):
                os.utime(path)
            return not file.read(1)
    return False


@after_fork
def _disown() -> None:
    """The held events are the parent's to write."""
    for recorder in _recorders:
        if recorder._filter:
            recorder._filter.clear()
