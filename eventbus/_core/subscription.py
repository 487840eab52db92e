"""One listener in one block."""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from eventbus._core.event import Event
from eventbus._core.listener import EventListener, GenericEventListener, ListenerGroup, as_event_classes

_ALL: Any = EventListener.event_classes


class Courier(Protocol):
    """Awaits what the async listeners of an `async with` block return."""

    def post(self, subscription: "Subscription", event: Event, coroutine: Coroutine[Any, Any, object]) -> None: ...


class Subscription:
    __slots__ = ("call", "classes", "courier", "listener", "members", "raises")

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


def wanting_later_chunks(route: Route) -> Route:
    """The part of a chunk's route that wants more than a span's first chunk: the same object, if all of it does."""
    wanting = tuple(each for each in route if declared(each.listener, "first_chunk_only") is not True)
    return route if len(wanting) == len(route) else wanting
