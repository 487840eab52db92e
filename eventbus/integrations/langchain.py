"""Records LangChain and LangGraph runs."""

from typing import TYPE_CHECKING, Any

from eventbus import Undo, has_listeners
from eventbus._support.optional import require
from eventbus.adapters._switch import Switch

if not TYPE_CHECKING:
    require("langchain_core", "langchain-core", "eventbus.integrations.langchain")

from langchain_core.tracers.context import register_configure_hook

from eventbus.integrations._langchain.handler import EventBusCallbackHandler

__all__ = ["EventBusCallbackHandler", "instrument", "uninstrument"]


class _Hook:
    """LangChain asks this for a handler whenever a run starts. A real context variable would miss other threads."""

    def get(self) -> EventBusCallbackHandler | None:
        return EventBusCallbackHandler() if _switch.is_on and has_listeners() else None


_switch = Switch()
_hook: Any = _Hook()
# There is no way to unregister, so this happens once, and the switch does the rest.
register_configure_hook(_hook, inheritable=True, handle_class=EventBusCallbackHandler)


def instrument() -> Undo:
    """Make every run that starts inside a block report to it, in any thread, with no `config` to pass."""
    return _switch.turn_on()


def uninstrument() -> None:
    """Undo every `instrument()` call. Runs that have started are reported to their end."""
    _switch.reset()
