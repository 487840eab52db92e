"""Our own log lines. They never quote an exception's text, which may hold content."""

import os
import sys
import traceback
from collections.abc import Hashable
from typing import Any

from eventbus._support.fork import lazy_import

_MAX_KEYS = 1000
_MAX_CAUSES = 5
_MAX_FRAMES = 30
_WITHHELD = "its text is left out; set EVENTBUS_LOG_EXCEPTION_TEXT=1 to log it"


def warn(message: str, *args: object, error: BaseException | None = None, once: bool = False) -> None:
    """With `once`, nothing is logged if this message has been with the same first argument."""
    _log("warning", message, args, error, once)


def log_failure(message: str, *args: object, error: BaseException | None = None, once: bool = False) -> None:
    _log("error", message, args, error, once)


class Once:
    """Says whether a key is new, to log each kind of trouble once. After 1,000 keys none is."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, object] = {}

    def __call__(self, key: Hashable) -> bool:
        mark = object()
        return len(self._seen) < _MAX_KEYS and self._seen.setdefault(key, mark) is mark


_logged: dict[str, Once] = {}


def warn_unreadable(what: str, error: Exception) -> None:
    """Say, once, that an event lacks something. Only the error's type is logged, as its text may quote content."""
    warn("Could not read %s (%s), so its event lacks it. This is logged once.", what, type(error).__name__, once=True)


def warn_not_found(what: str, loss: str) -> None:
    """Say, once, that a library's private name or stack frame is not where an adapter must find it."""
    warn("Could not find %s, so %s. This is logged once.", what, loss, once=True)


def private_field(owner: object, name: str, loss: str) -> Any:
    """An attribute that a library does not promise to keep. If it has gone, say so once and return None."""
    try:
        return getattr(owner, name)
    except AttributeError:
        warn_not_found(f"{type(owner).__name__}.{name}", loss)
        return None


def _log(level: str, message: str, args: tuple[object, ...], error: BaseException | None, once: bool) -> None:
    if once and not _logged.setdefault(message, Once())(args[:1]):
        return
    if sys.is_finalizing() and "logging" not in sys.modules:
        return  # nothing can be imported any more
    with lazy_import():
        import logging  # a tenth of the import time, and most programs never have anything to log

    write = getattr(logging.getLogger("eventbus"), level)
    if error is None or os.environ.get("EVENTBUS_LOG_EXCEPTION_TEXT") == "1":
        write(message, *args, exc_info=error)
    else:
        stand_in = type(type(error).__name__, (Exception,), {"__module__": type(error).__module__})(_WITHHELD)
        write(f"{message}\n%s", *args, _frames(error), exc_info=(type(error), stand_in, None))


def _frames(error: BaseException) -> str:
    """The types and the frames of an exception and its causes. Source lines are left out too: they hold literals."""
    lines: list[str] = []
    cause: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if cause is None:
            break
        frames = list(traceback.walk_tb(cause.__traceback__))[-_MAX_FRAMES:]
        places = [f'  File "{at.f_code.co_filename}", line {line}, in {at.f_code.co_name}' for at, line in frames]
        lines = ["Traceback (most recent call last):", *places, type(cause).__name__, *lines]
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return "\n".join(lines[:-1])
