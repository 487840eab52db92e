"""Records LangChain and LangGraph runs: through a callback handler, and wrappers for what callbacks cannot do."""

import functools
import sys
from typing import TYPE_CHECKING, Any

from eventbus._support.patches import Function, is_being_imported, lock, require
from eventbus.adapters import Adapter, Patches, around, contained
from eventbus.integrations._frameworks import hear_requests_beneath

if not TYPE_CHECKING:
    require("langchain_core", "langchain-core", "eventbus.integrations.langchain")

from langchain_core.embeddings import Embeddings
from langchain_core.tracers.context import register_configure_hook

from eventbus.integrations.langchain import _guards, _models
from eventbus.integrations.langchain._handler import EventBusCallbackHandler

__all__ = ["EventBusCallbackHandler", "instrument", "uninstrument"]

_MIDDLEWARE = "langchain.agents.middleware"
# By module, the functions to wrap. LangChain looks each up at every call, so this covers agents that exist already.
_WRAPPERS: dict[str, dict[str, Function]] = {
    "langchain_core.runnables.retry": {
        "RunnableRetry._sync_retrying": _guards.stopping_at_refusals,
        "RunnableRetry._async_retrying": _guards.stopping_at_refusals,
    },
    "langgraph.pregel._retry": {"_should_retry_on": _guards.passing_refusals},
    "langgraph.prebuilt.tool_node": {"_handle_tool_error": _guards.passing_answers},
    f"{_MIDDLEWARE}.human_in_the_loop": {"interrupt": _guards.confirming},
    **{
        f"{_MIDDLEWARE}.{name}": {
            "should_retry_exception": _guards.passing_refusals,
            "calculate_delay": _guards.reporting_waits,
        }
        for name in ("model_retry", "tool_retry")
    },
}
_EMBEDDING_METHODS = ("embed_documents", "embed_query", "aembed_documents", "aembed_query")


class _Hook:
    """LangChain asks this for a handler whenever a run starts. A real context variable would miss other threads."""

    #: The modules of `_WRAPPERS` that the program had not imported when the last run started.
    awaited: tuple[str, ...] = ()

    def get(self) -> EventBusCallbackHandler | None:
        if not _adapter.is_heard:
            return None
        for name in self.awaited:
            if (module := sys.modules.get(name)) and not is_being_imported(name):
                self._wrap(module)
        return EventBusCallbackHandler()

    def _wrap(self, module: Any) -> None:
        with lock:
            for path, wrap in _WRAPPERS[module.__name__].items() if _adapter.is_on else ():
                *owners, name = path.split(".")
                with contained(f"{module.__name__}.{path} in this version"):
                    _adapter._reroute(functools.reduce(getattr, owners, module), name, wrap)
            self.awaited = tuple(name for name in self.awaited if name != module.__name__)


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)
    _hook.awaited = tuple(_WRAPPERS)
    embedding = around(_models.embedding, lambda: _adapter.is_heard)
    patches._wrap_subclasses(Embeddings, dict.fromkeys(_EMBEDDING_METHODS, embedding))
    _guards.install(_adapter, patches)


_adapter = Adapter("langchain-core", _install, floor="1.0")
_hook: Any = _Hook()
# There is no way to unregister, so this happens once, and the hook lies idle while the adapter is off.
register_configure_hook(_hook, inheritable=True, handle_class=EventBusCallbackHandler)
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
