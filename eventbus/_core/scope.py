"""Who is listening here: blocks of subscriptions, and the cached route of each event class.

A context variable holds an immutable list of blocks. Leaving a block marks it closed and never
resets the variable, so it takes effect in every copy of the context and disturbs no other block.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from eventbus._core import signals
from eventbus._core.event import Event
from eventbus._core.listener import EventListener, Fanout, GenericEventListener, as_event_classes, members_of, on_change

if TYPE_CHECKING:
    from eventbus._core.queues.mailbox import Mailbox, PostOffice


class Subscription:
    """One listener in one block."""

    __slots__ = ("call", "classes", "listener", "mailbox", "members", "post_office", "raises")

    def __init__(self, listener: Any, raises: bool = False, post_office: "PostOffice | None" = None) -> None:
        self.listener = listener
        # The route already filters by class, so the wrapper's own check can be skipped.
        self.call: Callable[[Event], object] = listener.function if type(listener) is GenericEventListener else listener
        classes = getattr(listener, "event_classes", None) if _may_declare(listener, "event_classes") else None
        self.classes = (Event,) if classes is None else as_event_classes(classes)
        self.raises = raises or getattr(listener, "raise_error", False) is True
        self.post_office = post_office
        self.mailbox: Mailbox | None = None
        self.members: dict[int, Subscription] | None = {} if type(self.call) is Fanout else None

    def expand(self, event_class: type[Event] | None) -> Iterator["Subscription"]:
        """Yield this subscription if it wants the class, or for a Fanout those of its members that do."""
        if event_class and not issubclass(event_class, self.classes):
            return
        if self.members is None:
            yield self
            return
        assert isinstance(self.call, Fanout)
        for index, listener in enumerate(self.call.listeners):
            if index not in self.members:
                self.members.setdefault(index, Subscription(listener, self.raises, self.post_office))
            yield from self.members[index].expand(event_class)


def _may_declare(listener: object, name: str) -> bool:
    """False for mocks and proxies, which answer to any attribute."""
    return hasattr(type(listener), name) or name in getattr(listener, "__dict__", ())


Route = tuple[Subscription, ...]
_Routes = dict[object, Route]

# Every scope's route cache, by the scope's id.
_caches: dict[int, _Routes] = {}
# Raised in a forked child, where the parent's blocks count as closed.
_process_generation = 0


class Block:
    """The subscriptions of one `with` block, or the lease that keeps them alive for bound work."""

    __slots__ = ("caches", "generation", "is_open", "origin", "subscriptions", "token")

    def __init__(self, subscriptions: Route, origin: "Block | None" = None) -> None:
        self.subscriptions = subscriptions
        self.origin = origin
        self.is_open = True
        self.generation = _process_generation
        self.caches: dict[int, _Routes] = {}
        self.token: Token[Scope] | None = None

    def current(self) -> "Block | None":
        """The block that speaks for this one now, if any does."""
        if self.generation != _process_generation:
            return None
        if self.is_open:
            return self
        # A task that bound work left behind inherits the original block while that lasts.
        if self.origin and self.origin.is_open:
            return self.origin
        if self.subscriptions:  # of tripped guards
            return self
        return self.origin and self.origin.current()

    def close(self) -> None:
        guards = [
            member
            for subscription in self.subscriptions
            for member in members_of(subscription.listener)
            if getattr(member, "tripped", False) is True
        ]
        self.is_open = False
        self.subscriptions = tuple(map(self._lingering, guards))
        for routes in self.caches.copy().values():
            routes.clear()
        if guards:
            self.release_opener()
        else:
            self.token = None

    def _lingering(self, guard: Any) -> Subscription:
        subscription = Subscription(guard)
        subscription.call = functools.partial(self._refuse, guard)
        return subscription

    def _refuse(self, guard: Any, event: Event) -> None:
        self.release_opener()
        if any(self in (block, block.origin) for block in scope_var.get().blocks):
            guard(event)

    def release_opener(self) -> None:
        """A tripped guard stops the work that inherited its block, not the code after the block."""
        scope, token = scope_var.get(), self.token
        if token is None:
            return
        try:
            scope_var.reset(token)  # only as a test: it succeeds in the opening context and no other
        except (ValueError, RuntimeError):
            return
        self.token = None
        scope_var.set(Scope(tuple(block for block in scope.blocks if block is not self)))


class Scope:
    """The blocks around some code, outermost first."""

    __slots__ = ("blocks", "is_silent", "routes")

    def __init__(self, blocks: tuple[Block, ...]) -> None:
        self.blocks = blocks
        self.routes: _Routes = {}
        # Set once all blocks are known to have ended, for the fast path of @traced.
        self.is_silent = not blocks
        _caches[id(self)] = self.routes
        for block in blocks:
            block.caches[id(self)] = self.routes
            if block.origin:
                block.origin.caches[id(self)] = self.routes

    def __del__(self, caches: dict[int, _Routes] = _caches) -> None:
        caches.pop(id(self), None)
        for block in self.blocks:
            block.caches.pop(id(self), None)
            if block.origin:
                block.origin.caches.pop(id(self), None)

    def live_blocks(self) -> tuple[Block, ...]:
        live = tuple(filter(None, map(Block.current, self.blocks)))
        self.is_silent = not live
        return live

    def find_route(self, event_class: type[Event]) -> Route:
        """Return who hears this class now."""
        if event_class._on_record or _has_signal(event_class):
            # Receivers can vanish without notice, so this is cached under a key that the fast path misses.
            subscribers = self._cached((event_class,), lambda: self._subscribers(event_class))
            return (*subscribers, *map(Subscription, signals.receivers_of(event_class)))
        route = self._cached(event_class, lambda: self._subscribers(event_class))
        if _has_signal(event_class):  # another thread has just connected
            self.routes.pop(event_class, None)
        return route

    def defining(self, method: str) -> Route:
        """The subscriptions whose listeners have their own version of an optional `EventListener` method."""
        route = self.routes.get(method)
        if route is not None:
            return route
        default = getattr(EventListener, method)

        def find() -> Route:
            everyone = self._subscribers(None)
            return tuple(each for each in everyone if getattr(type(each.listener), method, default) is not default)

        return self._cached(method, find)

    def _cached(self, key: object, find: Callable[[], Route]) -> Route:
        route = self.routes.get(key)
        if route is None:
            witness = object()
            self.routes[witness] = ()
            route = self.routes[key] = find()
            if self.routes.pop(witness, None) is None:  # another thread cleared the cache meanwhile
                self.routes.pop(key, None)
        return route

    def _subscribers(self, event_class: type[Event] | None) -> Route:
        return tuple(
            member
            for block in self.live_blocks()
            if block.is_open or event_class is None or event_class._refusable
            for subscription in block.subscriptions
            for member in subscription.expand(event_class)
        )


def _has_signal(event_class: type[Event]) -> bool:
    return bool(signals.connected) and any(cls in signals.connected for cls in event_class.__mro__)


NO_SCOPE = Scope(())
scope_var: ContextVar[Scope] = ContextVar("eventbus.scope", default=NO_SCOPE)


def _forget_routes() -> None:
    for routes in _caches.copy().values():
        routes.clear()


def _after_fork() -> None:
    global _process_generation
    _process_generation += 1
    signals.reset_lock()
    _forget_routes()


on_change.append(_forget_routes)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
