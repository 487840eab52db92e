"""Hands an event to its listeners: in order, isolated from each other, and cause before effect."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from contextvars import copy_context
from types import CoroutineType
from typing import Any

from eventbus._core import signals
from eventbus._core.by_hand import note_refusal
from eventbus._core.errors import RunStopped, gravity, is_interruption, stands_in
from eventbus._core.event import Event
from eventbus._core.listener import (
    Listener,
    ListenerGroup,
    Route,
    Subscription,
    announce_change,
    as_listeners,
    check_listener,
    listener_name,
    members_of,
    wanting_later_chunks,
)
from eventbus._core.local import GREENLET, Delivery, Receipt, current_delivery, per_thread
from eventbus._core.scope import Scope, scope_var

MAX_CASCADE_DEPTH = 16
CASCADE_CUT = f"listeners recorded events more than {MAX_CASCADE_DEPTH} deep"

_get_scope, _modules = scope_var.get, sys.modules


def record_event(event: Event) -> None:
    """Deliver an event to the listeners of the blocks open here, outer blocks first.

    Raises what a guard raises, and the error of a listener that asked for that.
    """
    scope = _get_scope()
    try:
        route = scope.routes[type(event)]
    except KeyError:
        route = _find_route(scope, event)
    if not route:
        return
    delivery = current_delivery() if GREENLET in _modules else per_thread.delivery
    if delivery.event is not None:
        return _deliver_effect(delivery, event, scope, route)
    # The event last: iter() can start a garbage collection, whose finalizers may record events.
    delivery.remaining = remaining = iter(route)
    delivery.scope = scope
    delivery.event = event
    try:
        # The same loop as in finish_delivery, repeated because a call would add a quarter to the cost.
        for subscription in remaining:
            try:
                call = subscription.call
                if (result := call(event)) is not None:
                    _handle_result(subscription, event, result)
            except BaseException as error:
                _note_failure(delivery, subscription, event, error)
    finally:
        failures = delivery.failures
        delivery.event = delivery.remaining = delivery.failures = delivery.notes = None
        delivery.is_cut = False
    if failures:
        raise_gravest(event, failures)


async def arecord_event(event: Event) -> None:
    """Like `record_event`, then wait for room in full queues and for listeners with `run_inline`."""
    delivery = current_delivery()
    receipts: list[Receipt] = []
    outer, delivery.receipts = delivery.receipts, receipts
    try:
        record_event(event)
    finally:
        delivery.receipts = outer
    for receipt in receipts:
        await receipt()


def record_quietly(event: Event) -> None:
    """Record while the application's own exception is in flight, which no listener error may replace."""
    delivery = current_delivery()
    outer, delivery.quiet_event = delivery.quiet_event, event
    try:
        record_event(event)
    finally:
        delivery.quiet_event = outer


def run_in(scope: Scope, function: Callable[[Any], None], argument: object) -> None:
    """Call a function under other blocks than the current ones."""
    if _get_scope() is scope:
        return function(argument)
    # In a copy: this may run in a finalizer, where changing the interrupted context is not safe.
    context = copy_context()
    context.run(scope_var.set, scope)
    context.run(function, argument)


def deliver_to_blocks(event: Event, *, is_later_chunk: bool = False) -> None:
    """Like `record_event`, for an event that the receivers of signals have had in another process."""
    delivery, scope = current_delivery(), _get_scope()
    route = scope.subscribers(type(event))
    if event._on_arrival:
        event._on_arrival()
    _deliver_in_turn(delivery, event, scope, wanting_later_chunks(route) if is_later_chunk else route)


def record_later_chunk(event: Event) -> None:
    """Like `record_event`, for only those listeners that want more than a span's first chunk."""
    scope = _get_scope()
    route = scope.beyond_first_chunk(type(event))
    if route is scope.routes.get(type(event)):
        return record_event(event)
    delivery = current_delivery()
    if route:
        (_deliver_in_turn if delivery.event is None else _deliver_effect)(delivery, event, scope, route)


def _find_route(scope: Scope, event: object) -> Route:
    if isinstance(event, type) and issubclass(event, Event):
        raise TypeError(f"record_event takes an event, not its class; write {event.__name__}(...)")
    if not isinstance(event, Event):
        raise TypeError(f"record_event takes an Event, not {type(event).__name__}; wrap data in CustomEvent(data=...)")
    if event._on_record:
        event._on_record()
    return scope.find_route(type(event))


def finish_delivery(delivery: Delivery) -> None:
    """Deliver to the listeners that have not yet heard the event."""
    event = delivery.event
    for subscription in delivery.remaining or ():
        try:
            if (result := subscription.call(event)) is not None:
                _handle_result(subscription, event, result)
        except BaseException as error:
            _note_failure(delivery, subscription, event, error)


def _deliver_effect(delivery: Delivery, event: Event, scope: Scope, route: Route) -> None:
    """Deliver an event that a listener recorded, after finishing the delivery of its cause."""
    run_in(delivery.scope, finish_delivery, delivery)
    if delivery.depth >= MAX_CASCADE_DEPTH and not delivery.is_cut:
        delivery.is_cut = True
        signals.report_dropped(route[0].listener, 1, CASCADE_CUT)
    if delivery.is_cut:
        return
    delivery.depth += 1
    try:
        _deliver_in_turn(delivery, event, scope, route)
    except RunStopped as stop:
        stop._refused_an_effect = True
        raise
    finally:
        delivery.depth -= 1


def _deliver_in_turn(delivery: Delivery, event: Event, scope: Scope, route: Route) -> None:
    """Deliver an event, and then go back to the delivery that was under way, if one was."""
    outer = delivery.event, delivery.scope, delivery.remaining, delivery.failures, delivery.notes
    delivery.event, delivery.scope, delivery.remaining = event, scope, iter(route)
    delivery.failures = delivery.notes = None
    try:
        finish_delivery(delivery)
    finally:
        failures = delivery.failures
        delivery.event, delivery.scope, delivery.remaining, delivery.failures, delivery.notes = outer
        delivery.is_cut = delivery.is_cut and delivery.event is not None
    if failures:
        raise_gravest(event, failures)


def _handle_result(subscription: Subscription, event: Event, result: Any) -> None:
    if type(result) is not CoroutineType:
        # A task or a future runs whether or not it is awaited.
        if not hasattr(type(result), "__await__") or hasattr(type(result), "add_done_callback"):
            return
        result = _awaiting(result)
    if subscription.courier is None:
        result.close()
        name = listener_name(subscription.listener)
        raise TypeError(f"{name} returned a coroutine: use `async with register_event_listeners(...)`")
    subscription.courier.post(subscription, event, result)


async def _awaiting(awaitable: Awaitable[object]) -> None:
    await awaitable


def reaches_producer(subscription: Subscription, error: BaseException) -> bool:
    return subscription.raises or isinstance(error, RunStopped) or is_interruption(error)


def _note_failure(delivery: Delivery, subscription: Subscription, event: Event, error: BaseException) -> None:
    if isinstance(error, RunStopped):
        error._guard_id = id(subscription.listener)
    # A guard that refuses a listener's own span has not refused the event which that listener was hearing.
    is_second_hand = isinstance(error, RunStopped) and not event._refusable and error._refused_an_effect
    is_quiet = is_second_hand or (event is delivery.quiet_event and not is_interruption(error))
    if reaches_producer(subscription, error) and not is_quiet:
        delivery.failures = [*(delivery.failures or ()), (subscription, error)]
    else:
        signals.report_failure(subscription.listener, event, error)


def is_refused_already() -> bool:
    """For a guard that would ask a person: whether an earlier listener has refused the event being delivered."""
    return any(isinstance(error, RunStopped) and not stands_in(error) for _, error in current_delivery().failures or ())


def raise_gravest(event: Event, failures: list[tuple[Subscription, BaseException]]) -> None:
    """Raise one error, an interrupt before a stop before a bug, and report those that it displaces."""
    failures.sort(key=lambda failure: gravity(failure[1]))
    for subscription, error in failures[1:]:
        if not isinstance(error, RunStopped):
            signals.report_failure(subscription.listener, event, error)
    note_refusal(event)
    raise failures[0][1]


class Fanout(ListenerGroup):
    """Several listeners as one. Each is delivered to, and isolated, as if it were in the block itself."""

    def __init__(self, listeners: Iterable[Listener] = ()) -> None:
        self._members = list(as_listeners(listeners))

    def add(self, listener: Listener) -> None:
        """Add a listener. Blocks that are already open deliver to it from the next event on."""
        check_listener(listener)
        if any(member is self for member in members_of(listener)):
            raise ValueError("a Fanout cannot contain itself")
        self._members.append(listener)
        announce_change()

    def __call__(self, event: Event) -> None:
        # Reached through a wrapper or a subclass, which a block calls rather than expands.
        subscription, delivery = Subscription(self), Delivery()
        subscription.members = {}
        delivery.event, delivery.remaining = event, iter(subscription.expand(type(event)))
        finish_delivery(delivery)
        if delivery.failures:
            raise_gravest(event, delivery.failures)
