"""Where the adapter wraps LangChain, for what callbacks cannot do."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from langchain_core.embeddings import Embeddings

from eventbus._support.patches import Function, lock
from eventbus.adapters import Adapter, Patches, contained
from eventbus.integrations._beneath import hear_requests_beneath
from eventbus.integrations.langchain import _approvals, _embeddings, _retries, _starts

_MIDDLEWARE = "langchain.agents.middleware"
# Each is looked up when it is called, so agents that were built before `instrument()` are covered.
_SEAMS: dict[str, dict[str, Callable[[Adapter, Function], Function]]] = {
    "langchain_core.runnables.retry": {
        "RunnableRetry._sync_retrying": _retries.stopping_at_refusals,
        "RunnableRetry._async_retrying": _retries.stopping_at_refusals,
    },
    "langgraph.pregel._retry": {"_should_retry_on": _retries.passing_refusals},
    "langgraph.prebuilt.tool_node": {"_handle_tool_error": _starts.passing_answers},
    f"{_MIDDLEWARE}.human_in_the_loop": {"interrupt": _approvals.confirming},
    **{
        f"{_MIDDLEWARE}.{name}": {
            "should_retry_exception": _retries.passing_refusals,
            "calculate_delay": _retries.reporting_waits,
        }
        for name in ("model_retry", "tool_retry")
    },
}


class Patcher:
    """Patches each module once the program has imported it, and each embedding class once it is defined."""

    def __init__(self) -> None:
        self.adapter = Adapter("langchain-core", self._install, floor="1.0")
        self._patches: Patches | None = None
        self._waiting: tuple[str, ...] = ()

    def _install(self, patches: Patches) -> None:
        hear_requests_beneath(patches)
        if self._patches is None:
            self._watch_new_embeddings(patches)
        self._patches, self._waiting = patches, tuple(_SEAMS)
        _embeddings.observe_classes(self.adapter, patches)
        _starts.install(self.adapter, patches)

    def _watch_new_embeddings(self, patches: Patches) -> None:
        """This hook stays, and lies idle while the adapter is off."""

        base: Any = Embeddings

        def on_subclass(cls: Any, /, **options: Any) -> None:
            super(base, cls).__init_subclass__(**options)
            with lock, contained("a LangChain embedding class"):
                if self.adapter.is_on:
                    _embeddings.observe_classes(self.adapter, patches, cls)

        base.__init_subclass__ = classmethod(on_subclass)

    def catch_up(self) -> None:
        """Call this as a run starts: by then, whatever it uses has been imported."""
        for name in self._waiting:
            if (module := sys.modules.get(name)) and not getattr(module.__spec__, "_initializing", False):
                with lock:
                    if self.adapter.is_on and self._patches:
                        self._patch(self._patches, module)
                        self._waiting = tuple(each for each in self._waiting if each != name)

    def _patch(self, patches: Patches, module: Any) -> None:
        for path, wrap in _SEAMS[module.__name__].items():
            *owners, name = path.split(".")
            with contained(f"{module.__name__}.{path} in this version"):
                patches.wrap(functools.reduce(getattr, owners, module), name, functools.partial(wrap, self.adapter))
