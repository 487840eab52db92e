"""Several listeners as one."""

from collections.abc import Iterable

from eventbus._core.delivery import finish_delivery, raise_gravest
from eventbus._core.event import Event
from eventbus._core.listener import (
    Listener,
    ListenerGroup,
    Subscription,
    announce_change,
    as_listeners,
    check_listener,
    members_of,
)
from eventbus._core.local import Delivery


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
