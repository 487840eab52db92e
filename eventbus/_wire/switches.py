"""What the wire has been asked to do, and putting the taps on the HTTP clients while anything is asked."""

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from eventbus import Undo, has_listeners
from eventbus._spans.joining import seat_here
from eventbus._support.log import warn
from eventbus._support.optional import when_imported
from eventbus._support.patches import Patches, Switch, lock

#: By each client's module, the module of its tap.
CLIENTS = {
    "httpx": "httpx",
    "httpx2": "httpx",
    "requests": "requests",
    "aiohttp": "aiohttp",
    "botocore.endpoint": "botocore",
    "aiobotocore.endpoint": "botocore",
    "dspy._vendor.lm15.transports": "dspy",
}
_patches = Patches()
tapped = Switch(_patches.undo)

#: Every model call is recorded.
observing = Switch(library="http")
#: The calls inside a framework adapter's model span are, because a framework drops parts of the bill.
beneath = Switch()
asking_for_usage = Switch()
warning_outside = Switch()
refusing_outside = Switch()
#: No model request may reach the network, because a script or a recording answers them.
offline = Switch()
#: An adapter's word on the requests in this context: True to have them heard, or False if it has counted them itself.
wanted_var: ContextVar[bool | None] = ContextVar("eventbus.requests_wanted", default=None)


def turn_on(switch: Switch) -> Undo:
    """Turn a switch on, and with it the taps."""
    with lock, ExitStack() as handles:
        handles.enter_context(tapped.turn_on())
        handles.enter_context(switch.turn_on())
        for client, tap in _TAPS.items():
            when_imported(client, tap)
        return Undo(handles.pop_all().close)


def _tap(name: str, client: Any) -> None:
    module = importlib.import_module(f"eventbus._wire.taps.{name}")
    try:
        with lock:
            if tapped.is_on:
                module.install(client, _patches)
    except AttributeError as error:
        warn("The requests of this version of %s are not heard: %s", client.__name__, error)


_TAPS: dict[str, Callable[[Any], None]] = {client: functools.partial(_tap, name) for client, name in CLIENTS.items()}


def is_beneath_an_adapter() -> bool:
    return beneath.is_on and (wanted_var.get() or ((seat := seat_here()) is not None and seat.is_adapters))


def is_heard() -> bool:
    return (observing.is_on or is_beneath_an_adapter()) and has_listeners() and wanted_var.get() is not False


def matters_unheard() -> bool:
    """Whether a model request needs a look though nobody hears it."""
    return offline.is_on or asking_for_usage.is_on or warning_outside.is_on or refusing_outside.is_on
