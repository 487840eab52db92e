"""Hears the request inside a framework's model call, since frameworks keep only a part of a provider's bill."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from eventbus import Undo
from eventbus._support.patches import holding
from eventbus._wire import switches
from eventbus.adapters import Patches, refusals_unwrapped
from eventbus.integrations._sdk import ANTHROPIC, OPENAI


def hear_requests_beneath(patches: Patches) -> None:
    """For as long as an adapter's patches last. The SDKs' hooks are on too, as they know an SDK's retries."""
    with ExitStack() as handles:
        handles.enter_context(switches.turn_on(switches.beneath))
        for sdk in (OPENAI, ANTHROPIC):
            handles.enter_context(sdk.stand_by())
        patches._undos.append(Undo(handles.pop_all().close))


def left_to_the_wire(*args: Any, **kwargs: Any) -> Iterator[None]:
    """A hook for `around`, on a paid function that gets no span from its adapter. Each request gets its own."""
    with holding(switches.wanted_var, True), refusals_unwrapped():
        yield None


def counted_already(*args: Any, **kwargs: Any) -> Iterator[None]:
    """A hook for `around`, on a function that only delivers calls for which its adapter has recorded spans."""
    with holding(switches.wanted_var, False):
        yield None


def is_counted_already() -> bool:
    return switches.wanted_var.get() is False
