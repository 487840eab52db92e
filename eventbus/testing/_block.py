"""The `with` block in which model requests are answered here, and none reaches the network."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator

import eventbus
from eventbus._formats.routes import Route
from eventbus._support.fork import new_lock
from eventbus._wire import switches
from eventbus._wire.answers import Answer, Answerer, PlaybackError, answerers

_lock = new_lock()
# Blocks that overlap share one set-up, as finding and patching the libraries takes milliseconds.
_set_up = contextlib.ExitStack()


class Source(Answerer):
    """Where a block's answers come from."""

    # An adapter works only while somebody hears its calls.
    event_classes: tuple[type[eventbus.Event], ...] = (eventbus.LlmGenerationRequestEvent,)

    def __init__(self) -> None:
        self._lock = new_lock()
        self._failures: list[PlaybackError] = []

    def answer(self, route: Route, span: eventbus.Span | None) -> Answer:
        try:
            return self.find_answer(route, span)
        except PlaybackError as error:
            self.note_failure(error)
            raise

    @abstractmethod
    def find_answer(self, route: Route, span: eventbus.Span | None) -> Answer: ...

    def failures(self) -> list[PlaybackError]:
        return self._failures

    def note_failure(self, error: PlaybackError) -> PlaybackError:
        self._failures.append(error)
        return error

    @abstractmethod
    def check_all_used(self) -> None:
        """Raise `PlaybackError` if answers are left."""


@contextlib.contextmanager
def answering(source: Source) -> Iterator[None]:
    __tracebackhide__ = True
    with _lock:
        if not answerers:
            with contextlib.ExitStack() as handles:
                handles.enter_context(switches.turn_on(switches.offline))
                # An adapter is what stands in for its library's tools, and what lets a refusal through unwrapped.
                handles.enter_context(eventbus.instrument(libraries="all"))
                _set_up.push(handles.pop_all())
        answerers.append(source)
    try:
        with eventbus.register_event_listeners([source]):
            yield
    except Exception as error:
        if (failures := source.failures()) and error not in failures:  # a library has wrapped it, or gone on without it
            raise failures[0]  # noqa: B904  (what the library made of it stays as its context)
        raise
    finally:
        with _lock:
            answerers.remove(source)
            if not answerers:
                _set_up.close()
    if failures := source.failures():
        raise failures[0]
    source.check_all_used()
