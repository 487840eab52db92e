"""What the wire has been asked to do, and putting the taps on the HTTP clients while anything is asked."""

import functools
import importlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import eventbus
from eventbus import RunStopped, Undo, get_event_listeners, has_listeners
from eventbus._spans.paid import seat_here
from eventbus._support.log import warn
from eventbus._support.patches import Patches, Switch, lock, when_imported

#: By each client's module, the module of its tap.
CLIENTS = {
    "httpx": "httpx",
    "httpx2": "httpx",
    "requests": "requests",
    "aiohttp": "aiohttp",
    "aiohttp.client": "websockets",
    "websockets.asyncio.client": "websockets",
    "websockets.sync.client": "websockets",
    "botocore.endpoint": "botocore",
    "aiobotocore.endpoint": "botocore",
    "dspy._vendor.lm15.transports": "dspy",
}
_RECORDED = (
    *(eventbus.LlmGenerationResponseEvent, eventbus.LlmGenerationRequestEvent, eventbus.ModelCallEndEvent),
    *(eventbus.ModelCallStartEvent, eventbus.ToolExecutionStartEvent, eventbus.ToolExecutionResultEvent),
    *(eventbus.ConversationMessageStreamChunkEvent, eventbus.RetryEvent, eventbus.ExceptionRaisedEvent),
)
_patches = Patches()
tapped = Switch(_patches.undo)

#: Every model call is recorded.
observing = Switch(library="http")
#: The calls inside a framework adapter's model span are, because a framework drops parts of the bill.
beneath = Switch()
#: Whether streams are asked for their usage on every host, or on none. Otherwise it is on those known to accept that.
always_asking = Switch()
never_asking = Switch()
warning_outside = Switch()
refusing_outside = Switch()
#: No model request may reach the network, because a script or a recording answers them.
offline = Switch()
#: An adapter's word on the requests in this context: True to have them heard, or False if it has counted them itself.
wanted_var: ContextVar[bool | None] = ContextVar("eventbus.requests_wanted", default=None)


def turn_on(switch: Switch | None = None) -> Undo:
    """Turn the taps on, and a switch with them."""
    with lock, ExitStack() as handles:
        handles.enter_context(tapped.turn_on())
        if switch:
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


def is_heard(*, is_sdks: bool = False) -> bool:
    """Whether a model request here is recorded. If nobody wants what it would give, nothing of it is parsed."""
    is_on = is_sdks or observing.is_on or is_beneath_an_adapter()
    return is_on and any(map(has_listeners, _RECORDED)) and wanted_var.get() is not False


_REMEDY = "Open a block around it, or hand the work over with bind()."
_NOT_THE_APPLICATION = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent.parent}{os.sep}", "<")


def check_inside_a_block() -> None:
    if not (refusing_outside.is_on or warning_outside.is_on) or get_event_listeners():
        return
    place = _place_in_the_code()
    if refusing_outside.is_on:
        raise RunStopped(f"no block hears the model call at {place}, and outside_blocks is 'refuse'. {_REMEDY}")
    warn("No block hears the model call at %s, so no total or limit has it. %s", place, _REMEDY, once=True)


def _place_in_the_code() -> str:
    """The innermost frame that is no library's. A pool may run a library's function directly, and then has none."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    callers = [place for place in places if not place[0].startswith(_NOT_THE_APPLICATION) or "-packages" in place[0]]
    own = [place for place in callers if "-packages" not in place[0]]
    return "{}:{}".format(*(own[0] if own else (callers or places)[-1]))
