"""Hears the request inside a framework's model call, since frameworks keep only a part of a provider's bill."""

from contextlib import ExitStack

from eventbus import Undo
from eventbus._support.patches import Patches
from eventbus._wire import switches
from eventbus.integrations._sdk.adapter import ANTHROPIC, OPENAI


def hear_requests_beneath(patches: Patches) -> None:
    """For as long as an adapter's patches last. The SDKs' hooks are on too, as they know an SDK's retries."""
    with ExitStack() as handles:
        handles.enter_context(switches.turn_on(switches.beneath))
        for sdk in (OPENAI, ANTHROPIC):
            handles.enter_context(sdk.stand_by())
        patches._undos.append(Undo(handles.pop_all().close))
