"""Keeping a block's events, asserting on them, and making their times and ids repeat."""

import contextlib
import io
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar, overload

from eventbus import MASK, MASKED, Event, MaskingPolicy, listener_failed, register_event_listeners
from eventbus._core import sources
from eventbus.listeners import Printer

_Selected = TypeVar("_Selected", bound=Event)
_TRACE_TITLE = "The captured events:"


class CapturedEvents(Sequence[Event]):
    """The events heard so far, in order. Each failed assertion shows their trace."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        #: Errors that listeners raised. They fail the test, unless it expects them and clears this list.
        self.listener_errors: list[BaseException] = []

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return self._events[index]

    def __len__(self) -> int:
        return len(self._events)

    def __repr__(self) -> str:
        return f"<CapturedEvents: {len(self)}>"

    def of(self, *event_classes: type[_Selected]) -> list[_Selected]:
        """The events of these classes, subclasses included."""
        _check_classes(event_classes)
        return [event for event in self._events if isinstance(event, event_classes)]

    def one(self, event_class: type[_Selected]) -> _Selected:
        """Assert that there is exactly one event of this class, and return it."""
        __tracebackhide__ = True
        found = self.of(event_class)
        if len(found) != 1:
            raise self._failure(f"expected one {event_class.__name__}, found {len(found)}")
        return found[0]

    def assert_order(self, *event_classes: type[Event]) -> None:
        """Assert that events of these classes came in this order. Others may come between them."""
        __tracebackhide__ = True
        _check_classes(event_classes)
        remaining = iter(self._events)
        for position, wanted in enumerate(event_classes):
            if not any(isinstance(event, wanted) for event in remaining):
                earlier = ", ".join(cls.__name__ for cls in event_classes[:position])
                raise self._failure(f"found no {wanted.__name__}" + (f" after {earlier}" if earlier else ""))

    def assert_not_leaked(self, secret: str, *, masking: MaskingPolicy = MASKED) -> None:
        """Assert that the secret is in no key or value of any event's tracing dict under `masking`."""
        __tracebackhide__ = True
        if not isinstance(secret, str) or not secret:
            raise ValueError("the secret must be a non-empty string")
        if not self._events:
            raise AssertionError("no events were captured, so nothing was checked for the secret")
        leaks = dict.fromkeys(
            (key, type(event).__name__)
            for event in self._events
            for key, value in event.to_tracing_info(masking=masking).items()
            if _contains([key, value], secret)
        )
        if leaks:
            places = ", ".join(f"{key!r} of {event_class}" for key, event_class in leaks)
            trace = self.trace(masking=MASKED.derive(hide=[key for key, _ in leaks]))
            message = f"the secret is in {places}\n\n{_TRACE_TITLE}\n{trace}"
            raise AssertionError(message.replace(secret, MASK))

    def trace(self, *, verbose: bool = False, masking: MaskingPolicy | None = None) -> str:
        """The events as `Printer` shows them."""
        text = io.StringIO()
        printer = Printer(text, verbose=verbose, masking=masking)
        for event in self._events.copy():
            printer(event)
        return text.getvalue()

    def _titled_trace(self) -> str:
        return f"{_TRACE_TITLE}\n{self.trace() or '(none)'}"

    def _failure(self, message: str) -> AssertionError:
        return AssertionError(f"{message}\n\n{self._titled_trace()}")

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        """Add the trace to a failed assertion, and fail for listeners' errors."""
        __tracebackhide__ = True
        try:
            yield
        except Exception as error:
            for failure in self.listener_errors[:5]:
                error.add_note(f"A listener failed before this, with {failure!r}")
            notes = getattr(error, "__notes__", ())
            if isinstance(error, AssertionError) and not any(_TRACE_TITLE in text for text in (str(error), *notes)):
                error.add_note(f"\n{self._titled_trace()}")
            self.listener_errors.clear()
            raise
        errors, self.listener_errors = self.listener_errors, []
        if errors:
            times = "" if len(errors) == 1 else f" ({len(errors)} failures in all)"
            raise self._failure(f"a listener failed with {errors[0]!r}{times}") from errors[0]


@contextlib.contextmanager
def capture_events() -> Iterator[CapturedEvents]:
    """A block that keeps its events. If any listener fails meanwhile, leaving it raises `AssertionError`."""
    __tracebackhide__ = True
    captured = CapturedEvents()

    def note_failure(listener: object, *, exception: BaseException, **details: object) -> None:
        captured.listener_errors.append(exception)

    # The signal, not raise_errors: it covers inner blocks and async listeners, and no `except` can swallow it.
    with (
        captured._checked(),
        listener_failed.connected_to(note_failure),
        register_event_listeners([captured._events.append]),
    ):
        yield captured


def _check_classes(event_classes: tuple[object, ...]) -> None:
    if not event_classes or not all(isinstance(cls, type) and issubclass(cls, Event) for cls in event_classes):
        raise TypeError("expected one or more event classes as separate arguments, such as ToolExecutionStartEvent")


def _contains(value: object, secret: str) -> bool:
    """Searches the values themselves: in JSON text, a secret with a quote or a newline would look different."""
    if isinstance(value, dict):
        return _contains([*value, *value.values()], secret)
    if isinstance(value, list):
        return any(_contains(item, secret) for item in value)
    return secret in str(value)


@contextlib.contextmanager
def fixed_clock_and_ids(
    *, start_ns: int = 1_735_689_600_000_000_000, tick_ns: int = 1_000_000, seed: int = 0
) -> Iterator[None]:
    """Make timestamps, durations and ids repeat from run to run, in the whole process.

    The clock starts at `start_ns`, 2025-01-01 UTC by default, and moves on by `tick_ns` each time it is read.
    """
    if not (isinstance(start_ns, int) and isinstance(tick_ns, int) and tick_ns > 0):
        raise ValueError("start_ns must be an integer, and tick_ns a positive one")
    ticks = itertools.count(0, tick_ns)
    real = sources.wall_ns, sources.monotonic_ns, sources.random_bits
    origin = sources.monotonic_ns()
    sources.wall_ns = lambda: start_ns + next(ticks)
    sources.monotonic_ns = lambda: origin + next(ticks)
    sources.random_bits = random.Random(seed).getrandbits
    try:
        yield
    finally:
        sources.wall_ns, sources.monotonic_ns, sources.random_bits = real
