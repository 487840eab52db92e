"""What a listener is, the optional attributes with which it shapes its delivery, and its place in one block."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from eventbus._core.event import Event

Listener: TypeAlias = Callable[[Event], object]
_Heard = TypeVar("_Heard", bound=Event)

# Called when who hears what changes outside any block, so that cached routes can be dropped.
on_change: list[Callable[[], None]] = []


def announce_change() -> None:
    for callback in on_change:
        callback()


class EventListener(ABC):
    """The base of stateful listeners. Any callable may carry the same attributes."""

    #: The classes to hear, subclasses included. Read once, when a block begins.
    event_classes: Sequence[type[Event]] = (Event,)
    #: Whether an error in this listener reaches the producer.
    raise_error: bool = False
    #: Whether `arecord_event` waits until this async listener has heard the event.
    run_inline: bool = False
    #: Whether a worker in another process must ask this listener about each start before it goes on.
    refuses_starts: bool = False
    #: Whether, of a model span's chunks, this listener hears only the first. If all say so, no more are built.
    first_chunk_only: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls) and "first_chunk_only" not in vars(cls):
            cls.first_chunk_only = False  # what suits its base's `__call__` may not suit its own

    @property
    def tripped(self) -> bool:
        """For a guard: whether it goes on refusing work that inherited its block, once that has ended."""
        return False

    def raise_if_stopped(self) -> None:
        """For a guard: raise `RunStopped` if work that has started may not go on. See `check_guards`."""

    def outer_traceparent(self) -> str | None:
        """For a bridge to another tracer: the W3C `traceparent` that a span with no parent should continue."""

    def _readmit(self, start: Event) -> None:
        """For a guard that reserves: a request has joined the span that `start` now describes better."""

    def _judge_tool_call(self, start: Any, is_forced: bool) -> None:
        """For a guard: a reply asks for a tool that will have no span, and the application has yet to see that."""

    def _may_refuse_tools(self, span: Any) -> bool:
        """For a guard with that method: whether this call's stream must be held from its first tool call."""
        return True

    @abstractmethod
    def __call__(self, event: Event) -> object:
        """Hear one event. A coroutine that this returns is awaited in order, under `async with`."""


class GenericEventListener(EventListener):
    """Calls `function` with the events of one class or of a list of classes, subclasses included."""

    def __init__(
        self, event_classes: type[_Heard] | Iterable[type[_Heard]], function: Callable[[_Heard], object]
    ) -> None:
        self.event_classes = as_event_classes(event_classes)
        check_listener(function)
        self.function: Callable[[Any], object] = function

    def __call__(self, event: Event) -> object:
        if isinstance(event, tuple(self.event_classes)):
            return self.function(event)
        return None

    def __repr__(self) -> str:
        return f"GenericEventListener({listener_name(self.function)})"


class ListenerGroup(EventListener):
    """A block delivers to the members of a direct subclass as if they were its own listeners."""

    _members: list[Listener]

    @property
    def listeners(self) -> tuple[Listener, ...]:
        return tuple(self._members)


def members_of(listener: Any) -> list[Any]:
    """The listener and every listener that it stands for."""
    bases = type(listener).__mro__  # isinstance() is slow for abstract classes, and a server asks for every request
    if GenericEventListener in bases:
        return [listener, *members_of(listener.function)]
    if ListenerGroup in bases:
        return [listener, *(found for member in listener.listeners for found in members_of(member))]
    return [listener]


def is_async(listener: object) -> bool:
    return any(
        inspect.iscoroutinefunction(type(member).__call__)
        or (EventListener not in type(member).__mro__ and inspect.iscoroutinefunction(member))
        for member in members_of(listener)
    )


def listener_name(listener: object) -> str:
    """A name for messages. Not repr(), which may show what the listener has collected."""
    if isinstance(listener, GenericEventListener):
        return listener_name(listener.function)
    return str(getattr(listener, "__qualname__", type(listener).__qualname__))


def as_event_classes(classes: Any) -> tuple[type[Event], ...]:
    is_many = isinstance(classes, (tuple, list, Iterable)) and not isinstance(classes, (str, type))
    checked = tuple(classes) if is_many else (classes,)
    for cls in checked:
        if not (isinstance(cls, type) and issubclass(cls, Event)):
            given = f"the class {cls.__name__}" if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
            raise TypeError(f"expected a subclass of Event, such as ToolExecutionStartEvent, but got {given}")
    return checked


def as_listeners(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    if isinstance(listeners, str) or not isinstance(listeners, (list, tuple, Iterable)):
        raise TypeError(f"expected a list of listeners, got {type(listeners).__name__}; write [listener]")
    checked = tuple(listeners)
    for listener in checked:
        check_listener(listener)
    return checked


def check_listener(listener: object) -> None:
    if EventListener in type(listener).__mro__:
        return  # callable, and no function; a server checks its listeners for every request
    if isinstance(listener, type):
        hint = "filter with GenericEventListener(cls, function)" if issubclass(listener, Event) else "pass an instance"
        raise TypeError(f"{listener.__name__} is a class, not a listener; {hint}")
    if not callable(listener):
        raise TypeError(f"a listener is a callable that takes one event, but {type(listener).__name__} is not callable")
    if inspect.isgeneratorfunction(listener) or inspect.isasyncgenfunction(listener):
        raise TypeError(f"{listener_name(listener)} is a generator function, so its body would never run; remove yield")
    if inspect.isfunction(listener):
        code = listener.__code__
        required = code.co_argcount - len(listener.__defaults__ or ())
        if required > 1 or not (code.co_argcount or code.co_flags & inspect.CO_VARARGS):
            raise TypeError(f"the listener {listener_name(listener)} must take one positional argument, the event")


_ALL: Any = EventListener.event_classes


class Courier(Protocol):
    """Awaits what the async listeners of an `async with` block return."""

    def post(self, subscription: "Subscription", event: Event, coroutine: Coroutine[Any, Any, object]) -> None: ...


class Subscription:
    def __init__(self, listener: Any, raises: bool = False, courier: Courier | None = None) -> None:
        self.listener = listener
        # The route already filters by class, so the wrapper's own check can be skipped.
        self.call: Callable[[Event], object] = listener.function if type(listener) is GenericEventListener else listener
        classes = declared(listener, "event_classes")
        self.classes = _ALL if classes is None or classes is _ALL else as_event_classes(classes)
        self.raises = raises or getattr(listener, "raise_error", False) is True
        self.courier = courier
        self.members: dict[int, Subscription] | None = {} if ListenerGroup in type(self.call).__bases__ else None

    def expand(self, event_class: type[Event] | None) -> list["Subscription"]:
        """This subscription if it wants the class, or for a group those of its members that do."""
        if event_class and not issubclass(event_class, self.classes):
            return []
        if self.members is None:
            return [self]
        assert isinstance(self.call, ListenerGroup)
        found = []
        for index, listener in enumerate(self.call.listeners):
            if index not in self.members:
                self.members.setdefault(index, Subscription(listener, self.raises, self.courier))
            found += self.members[index].expand(event_class)
        return found


Route = tuple[Subscription, ...]


def declared(listener: object, name: str) -> Any:
    """An optional attribute of a listener. None for mocks and proxies, which answer to any attribute."""
    is_its_own = hasattr(type(listener), name) or name in getattr(listener, "__dict__", ())
    return getattr(listener, name, None) if is_its_own else None


def any_declares(flag: str, *listeners: object) -> bool:
    return any(declared(member, flag) is True for listener in listeners for member in members_of(listener))


def wanting_later_chunks(route: Route) -> Route:
    """The part of a chunk's route that wants more than a span's first chunk: the same object, if all of it does."""
    wanting = tuple(each for each in route if declared(each.listener, "first_chunk_only") is not True)
    return route if len(wanting) == len(route) else wanting
