"""Who is listening here: blocks of subscriptions, and the cached route of each event class.

A context variable holds an immutable list of blocks. Leaving a block marks it closed and never
resets the variable, so it takes effect in every copy of the context and disturbs no other block.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any

from eventbus._core import listener, signals
from eventbus._core.event import Event
from eventbus._support.fork import WeakBag, after_fork

_all_scopes: "WeakBag[Scope]" = WeakBag()
# Raised in a forked child, where the parent's blocks count as gone.
_process_generation = 0


class Block:
    """The subscriptions of one `with` block."""

    #: Under `eventbus run`, one block is around all code in each process. So it is never lent, leased or invited to.
    is_process_wide = False

    def __init__(self, subscriptions: listener.Route, stands_for: "Block | None" = None) -> None:
        self.subscriptions = subscriptions
        self.is_open = True
        self.left_behind: TrippedGuards | None = None
        #: The scopes whose routes lead here.
        self.scopes: WeakBag[Scope] = WeakBag()
        self.token: Token[Scope] | None = None
        #: By their owners: functions that may have a last event for the listeners, such as that a job was lost.
        self.before_close: dict[object, Callable[[Block], None]] = {}
        #: The model calls that later requests may continue. See `_spans/conversation.py`.
        self.conversations: Any = None
        self._stands_for = stands_for
        self._generation = _process_generation

    @property
    def origin(self) -> "Block":
        """The user's block: this one, or the one that it stands for."""
        return self._stands_for or self

    def current(self) -> "Block | None":
        """The block that speaks for this one now, if any does."""
        if self._generation != _process_generation:
            return None
        return self if self.is_open else self._successor()

    def _successor(self) -> "Block | None":
        return self.left_behind

    def deliver_last_events(self) -> None:
        while self.before_close:
            try:
                _, deliver = self.before_close.popitem()
            except KeyError:  # another thread has just removed the last one
                return
            deliver(self)

    def close(self) -> None:
        self.deliver_last_events()
        members = (
            member for subscription in self.subscriptions for member in listener.members_of(subscription.listener)
        )
        if guards := [member for member in members if getattr(member, "tripped", False) is True]:
            self.left_behind = TrippedGuards(guards, self)
        self.is_open, self.subscriptions, self.token, self.conversations = False, (), None, None
        for scope in self.scopes.members():
            scope.forget_routes()
        if self.left_behind:
            self.left_behind.release_opener()


class TrippedGuards(Block):
    """What a closed block leaves behind: guards that go on refusing the work that inherited it, and hear no more."""

    def __init__(self, guards: list[Any], closed: Block) -> None:
        super().__init__(tuple(map(listener.Subscription, guards)), closed.origin)
        self.is_open, self.token, self._generation = False, closed.token, closed._generation
        for subscription in self.subscriptions:
            subscription.call = functools.partial(self._refuse, subscription.listener)

    def _successor(self) -> Block:
        return self

    def _refuse(self, guard: Any, event: Event) -> None:
        self.release_opener()
        if any(block.origin is self.origin for block in scope_var.get().blocks):
            guard(event)

    def release_opener(self) -> None:
        """The code after the block did not inherit it, so its context lets go of the guards."""
        scope, token = scope_var.get(), self.token
        if token is None:
            return
        try:
            scope_var.reset(token)  # only as a test: it succeeds in the opening context and no other
        except (ValueError, RuntimeError):
            return
        self.token = None
        scope_var.set(Scope(tuple(block for block in scope.blocks if block.origin is not self.origin)))


class Scope:
    """The blocks around some code, outermost first."""

    def __init__(self, blocks: tuple[Block, ...]) -> None:
        self.blocks = blocks
        # Set once all blocks are known to have ended, for the fast path of @traced.
        self.is_silent = not blocks
        self.forget_routes()
        _all_scopes.add(self)
        for block in blocks:
            block.scopes.add(self)
            if block.origin is not block:
                block.origin.scopes.add(self)

    def forget_routes(self) -> None:
        """New tables, so that a route which another thread is just working out goes into an old one."""
        self._by_class: dict[type[Event] | None, listener.Route] = {}
        self._by_method: dict[str, listener.Route] = {}
        #: The whole route of each class that needs no look at each event. `record_event` tries this first.
        self.routes: dict[type[Event], listener.Route] = {}
        #: The same for the chunks after a span's first.
        self.later_chunks: dict[type[Event], listener.Route] = {}
        #: What work that is bound here shares. See `binding.py`.
        self.lease: Any = None

    def live_blocks(self) -> tuple[Block, ...]:
        live = tuple(filter(None, map(Block.current, self.blocks)))
        self.is_silent = not live
        return live

    def find_route(self, event_class: type[Event]) -> listener.Route:
        """Return who hears this class now, the receivers of signals included."""
        routes = self.routes
        route = self.subscribers(event_class)
        if signals.is_connected(event_class):  # receivers can vanish without notice, so they are never cached
            return (*route, *map(listener.Subscription, signals.receivers_of(event_class)))
        if not event_class._on_record:
            routes[event_class] = route
        return route

    def beyond_first_chunk(self, event_class: type[Event]) -> listener.Route:
        """Return who hears the chunks after a span's first."""
        cache = self.later_chunks
        if event_class in cache:
            return cache[event_class]
        route = listener.wanting_later_chunks(self.find_route(event_class))
        if not signals.is_connected(event_class):
            cache[event_class] = route
        return route

    def subscribers(self, event_class: type[Event] | None = None) -> listener.Route:
        """The subscriptions that want this class, or all of them."""
        cache = self._by_class
        if event_class not in cache:
            found: list[listener.Subscription] = []
            for block in self.blocks:
                if (live := block.current()) and (live.is_open or event_class is None or event_class._refusable):
                    for subscription in live.subscriptions:
                        found += subscription.expand(event_class)
            cache[event_class] = tuple(found) if len(found) < 2 else _without_repeats(found)
        return cache[event_class]

    def note_tool(self, start: Event) -> None:
        """Tell the conversations here that a tool has a span of its own, so that none is inferred for it."""
        for block in self.blocks[::-1]:
            if (table := block.conversations or block.origin.conversations) and table.claim(start):
                return

    def defining(self, method: str) -> listener.Route:
        """The subscriptions whose listeners have their own version of an optional `EventListener` method."""
        cache = self._by_method
        if method not in cache:
            default = getattr(listener.EventListener, method)
            cache[method] = tuple(
                each for each in self.subscribers() if getattr(type(each.listener), method, default) is not default
            )
        return cache[method]


def _without_repeats(route: list[listener.Subscription]) -> listener.Route:
    """A total or a limit hears an event once, at its outermost place, however many blocks it is in."""
    if len({id(each.call) for each in route}) == len(route):
        return tuple(route)
    firsts = {id(each.call): each for each in reversed(route) if listener.declared(each.call, "_hears_once") is True}
    return tuple(each for each in route if firsts.get(id(each.call), each) is each)


NO_SCOPE = Scope(())
scope_var: ContextVar[Scope] = ContextVar("eventbus.scope", default=NO_SCOPE)


def _forget_all_routes() -> None:
    for scope in _all_scopes.members():
        scope.forget_routes()


@after_fork
def _disown_blocks() -> None:
    global _process_generation
    _process_generation += 1
    _forget_all_routes()


listener.on_change.append(_forget_all_routes)
