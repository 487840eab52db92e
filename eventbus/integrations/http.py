"""Records the model calls of any client that sends them through httpx, httpx2, requests, aiohttp, botocore or DSPy."""

from eventbus import Undo
from eventbus._support.patches import lock
from eventbus._wire import switches

__all__ = ["instrument", "uninstrument"]

_handles: list[Undo] = []


def instrument() -> Undo:
    """Observe each of those clients, from when the program has imported it."""
    with lock:
        _handles.append(handle := switches.turn_on(switches.observing))

    def undo() -> None:
        with lock:
            handle.undo()
            _handles[:] = [each for each in _handles if each is not handle]

    return Undo(undo)


def uninstrument() -> None:
    """Undo every `instrument()` call. Requests that have started are reported to their end."""
    with lock:
        while _handles:
            _handles.pop().undo()
