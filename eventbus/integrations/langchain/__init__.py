"""Records LangChain and LangGraph runs."""

from typing import TYPE_CHECKING, Any

from eventbus import Undo
from eventbus._support.optional import require

if not TYPE_CHECKING:
    require("langchain_core", "langchain-core", "eventbus.integrations.langchain")

from langchain_core.tracers.context import register_configure_hook

from eventbus.integrations.langchain._handler import EventBusCallbackHandler
from eventbus.integrations.langchain._patching import Patcher

__all__ = ["EventBusCallbackHandler", "instrument", "uninstrument"]


class _Hook:
    """LangChain asks this for a handler whenever a run starts. A real context variable would miss other threads."""

    def get(self) -> EventBusCallbackHandler | None:
        if not _adapter.is_heard:
            return None
        _patcher.catch_up()
        return EventBusCallbackHandler()


_patcher = Patcher()
_adapter = _patcher.adapter
_hook: Any = _Hook()
# There is no way to unregister, so this happens once, and the adapter does the rest.
register_configure_hook(_hook, inheritable=True, handle_class=EventBusCallbackHandler)


def instrument() -> Undo:
    """Make every run that starts inside a block report to it, in any thread, with no `config` to pass."""
    return _adapter.instrument()


def uninstrument() -> None:
    """Undo every `instrument()` call. Runs that have started are reported to their end."""
    _adapter.uninstrument()
