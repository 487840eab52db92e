"""The `with` block of listeners, and questions about who is listening."""

import functools
import inspect
from collections.abc import Iterable
from contextvars import copy_context
from types import TracebackType
from typing import TYPE_CHECKING, Any

from eventbus._core import signals
from eventbus._core.errors import RunStopped, is_interruption
from eventbus._core.event import Event
from eventbus._core.listener import (
    Listener,
    Subscription,
    any_declares,
    as_event_classes,
    as_listeners,
    is_async,
    listener_name,
)
from eventbus._core.scope import Block, Scope, TrippedGuards, scope_var
from eventbus._support.fork import lazy_import
from eventbus._support.patches import default_observing
from eventbus._support.waits import running_loop

if TYPE_CHECKING:
    from eventbus._core.mailbox import PostOffice


@functools.cache
def _post_office_class() -> "type[PostOffice]":
    with lazy_import():
        from eventbus._core.mailbox import PostOffice  # it needs asyncio

    return PostOffice


class register_event_listeners:  # noqa: N801
    """A `with` or `async with` block whose listeners hear the events recorded inside it, and no others.

    With `raise_errors`, a listener's error reaches the producer once the others have heard the event.
    Each async listener has a queue that slows producers at `queue_size` events; leaving the block
    waits up to `drain_timeout` seconds for the queues to empty.
    """

    def __init__(
        self,
        event_listeners: Iterable[Listener],
        *,
        raise_errors: bool = False,
        queue_size: int = 1024,
        drain_timeout: float = 5.0,
    ) -> None:
        if queue_size < 1 or drain_timeout < 0:
            raise ValueError("queue_size must be at least 1, and drain_timeout at least 0")
        self._listeners = as_listeners(event_listeners)
        self._raise_errors = raise_errors
        self._queue_size = queue_size
        self._drain_timeout = drain_timeout
        self._block: Block | None = None
        self._post_office: PostOffice | None = None

    def __enter__(self) -> None:
        self._refuse_async("use `async with register_event_listeners(...)`")
        self._open(None)

    def __exit__(self, *exception: object) -> None:
        if self._block:
            self._block.close()
            self._listeners, self._post_office = (), None

    async def __aenter__(self) -> None:
        if not running_loop():  # trio, say
            self._refuse_async("it needs a running asyncio loop")
            return self._open(None)
        post_office = _post_office_class()(self._queue_size, self._drain_timeout)
        self._open(post_office)
        post_office.context = copy_context()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # A coroutine that is being closed may not await, though an async generator may.
        in_generator = traceback is not None and traceback.tb_frame.f_code.co_flags & inspect.CO_ASYNC_GENERATOR
        post_office = self._post_office
        try:
            if self._block:
                self._block.deliver_last_events()  # before the drain, so that async listeners hear them too
            if post_office and post_office.mailboxes and (in_generator or not isinstance(error, GeneratorExit)):
                await post_office.drain()
        finally:
            self.__exit__()
            if post_office:
                post_office.close()

    def _refuse_async(self, advice: str) -> None:
        for listener in self._listeners:
            if is_async(listener):
                raise TypeError(f"{listener_name(listener)} is async: {advice}")

    def _open(self, post_office: "PostOffice | None") -> None:
        if self._block:
            raise RuntimeError("this block has been entered before; call register_event_listeners again")
        self._post_office = post_office
        self._block = Block(tuple(Subscription(each, self._raise_errors, post_office) for each in self._listeners))
        if not default_observing.is_decided and any_declares("_limits_model_calls", *self._listeners):
            default_observing.turn_on()
        self._block.token = scope_var.set(Scope((*scope_var.get().live_blocks(), self._block)))


def get_event_listeners() -> list[Listener]:
    """Return the listeners of the blocks that are open here, outermost first."""
    blocks = scope_var.get().live_blocks()
    return [subscription.listener for block in blocks if block.is_open for subscription in block.subscriptions]


def has_listeners(event_class: type[Event] = Event) -> bool:
    """Whether an event of this class, or for `Event` of any class, would be heard if recorded here."""
    scope = scope_var.get()
    if event_class is Event:
        return any(block.subscriptions for block in scope.live_blocks()) or signals.has_receivers()
    try:
        return bool(scope.routes[event_class])
    except (KeyError, TypeError):
        return bool(scope.find_route(*as_event_classes([event_class])))


def check_guards() -> None:
    """Raise `RunStopped` if a guard wants the work here to stop: before a retry, say. Records nothing."""
    for block in scope_var.get().blocks:
        if not block.is_open and isinstance(guards := block.current(), TrippedGuards):
            guards.release_opener()
    ask_guards("raise_if_stopped")


def ask_guards(method: str, *args: Any) -> None:
    """Call an optional method of the listeners here. Only a refusal reaches the caller."""
    for subscription in scope_var.get().defining(method):
        try:
            getattr(subscription.listener, method)(*args)
        except RunStopped as stop:
            stop._guard_id = id(subscription.listener)
            raise
        except Exception as error:
            if is_interruption(error):
                raise
            signals.report_failure(subscription.listener, args[0] if args else Event(name="check_guards"), error)
