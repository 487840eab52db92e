"""What is process-wide: blinker signals for events, and reports of failures and losses."""

import inspect
import weakref
from typing import Any

from blinker import Signal

from eventbus._core.event import Event
from eventbus._core.listener import announce_change, as_event_classes, listener_name
from eventbus._core.local import current_delivery
from eventbus._support.fork import new_lock
from eventbus._support.log import log_failure, warn

listener_failed = Signal("Sent as `receiver(listener, event=, exception=, count=)` for each failure of a listener.")
events_dropped = Signal("Sent as `receiver(listener, count=, reason=)` when events cannot be delivered.")

_signals: dict[type[Event], "_EventSignal"] = {}
# The signals that may have receivers. Empty in most programs, which is what keeps them free.
connected: dict[type[Event], "_EventSignal"] = {}
_lock = new_lock()
_failures: dict[object, int] = {}


class _EventSignal(Signal):
    def __init__(self, event_class: type[Event]) -> None:
        super().__init__(f"Every {event_class.__name__} in this process.")
        self._event_class = event_class

    def connect(self, receiver: Any, *args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutinefunction(receiver):
            raise TypeError("a signal's receiver cannot be async; use `async with register_event_listeners(...)`")
        with _lock:
            super().connect(receiver, *args, **kwargs)
            connected[self._event_class] = self
        announce_change()
        return receiver


def signal_for(event_class: type[Event]) -> Signal:
    """Return the signal whose receivers get every event of this class, from any thread, block or not.

    blinker holds receivers weakly: keep a reference, or connect with `weak=False`.
    """
    (checked,) = as_event_classes([event_class])
    return _signals.get(checked) or _signals.setdefault(checked, _EventSignal(checked))


def has_receivers() -> bool:
    """Whether any event signal has a receiver. Forgets the signals that have none left."""
    for event_class, signal in connected.copy().items():
        if not signal.receivers:
            with _lock:
                if not signal.receivers:
                    connected.pop(event_class, None)
            announce_change()
    return bool(connected)


def is_connected(event_class: type[Event]) -> bool:
    return bool(connected) and any(cls in connected for cls in event_class.__mro__)


def receivers_of(event_class: type[Event]) -> list[Any]:
    signals = [signal for cls in reversed(event_class.__mro__) if (signal := connected.get(cls))]
    return [receiver for signal in signals for receiver in _receivers(signal, None)] if has_receivers() else []


def _receivers(signal: Signal, sender: object) -> list[Any]:
    while not signal.is_muted:
        try:
            return list(signal.receivers_for(sender))
        except (KeyError, RuntimeError):
            continue  # another thread disconnected a receiver while blinker was listing them
    return []


def report_failure(listener: object, event: Event, error: BaseException) -> None:
    count = _count_failure(listener, error)
    _send(listener_failed, listener, event=event, exception=error, count=count)


def report_dropped(listener: object, count: int, reason: str) -> None:
    """Report that a listener lost events: warn the first time, and send `events_dropped` each time."""
    if _count(listener, "dropped") == 1:
        warn(
            "%s lost %d event(s): %s. Later losses are only sent on the events_dropped signal.",
            *(listener_name(listener), count, reason),
        )
    _send(events_dropped, listener, count=count, reason=reason)


def _count_failure(listener: object, error: BaseException) -> int:
    count = _count(listener, "failed")
    if count == 1:
        message = "The event listener %s failed. Later failures are only sent on the listener_failed signal."
        log_failure(message, listener_name(listener), error=error)
    return count


def _count(listener: Any, what: str) -> int:
    """Count for as long as the listener lives, over all of its blocks."""
    # A bound method is a new object at each access, so it is counted on its instance.
    owner = listener.__self__ if inspect.ismethod(listener) else listener
    key: tuple[object, ...] = (id(owner), listener_name(listener), what)
    with _lock:
        if key not in _failures:
            try:
                weakref.finalize(owner, _failures.pop, key, None).atexit = False
            except (TypeError, ImportError):  # it takes no weak reference, or the interpreter is exiting
                key = (type(owner), *key[1:])
        count = _failures[key] = _failures.get(key, 0) + 1
    return count


def _send(signal: Signal, sender: object, **details: object) -> None:
    # A receiver that records an event may cause the very failure that it is being told about.
    delivery = current_delivery()
    if delivery.signal is signal:
        return
    outer, delivery.signal = delivery.signal, signal
    try:
        for receiver in _receivers(signal, sender):
            try:
                receiver(sender, **details)
            except Exception as error:
                _count_failure(receiver, error)
    finally:
        delivery.signal = outer
