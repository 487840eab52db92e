"""Adapters for other libraries. Each library is an optional extra, imported only when it is used."""

import importlib
import importlib.util
import sys
from contextlib import ExitStack
from typing import Any

from eventbus import Undo

__all__ = ["instrument", "uninstrument"]

# Each adapter, and the library that it observes.
_LIBRARIES = {"openai": "openai", "anthropic": "anthropic", "langchain": "langchain_core"}


def instrument(client: object = None) -> Undo:
    """Observe one `openai` or `anthropic` client, or else every client of the installed SDKs, and LangChain.

    However often this is called, a request is reported once. That lasts until every handle is undone.
    """
    if client is not None:
        undo: Undo = _adapter_for(client).instrument(client)
        return undo
    installed = [name for name, library in _LIBRARIES.items() if importlib.util.find_spec(library)]
    if not installed:
        raise ModuleNotFoundError("instrument() has nothing to observe: install openai, anthropic or langchain-core")
    with ExitStack() as handles:
        for name in installed:
            handles.enter_context(importlib.import_module(f"{__name__}.{name}").instrument())
        return Undo(handles.pop_all().close)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    if client is not None:
        _adapter_for(client).uninstrument(client)
        return
    for name in _LIBRARIES:
        if adapter := sys.modules.get(f"{__name__}.{name}"):
            adapter.uninstrument()


def _adapter_for(client: object) -> Any:
    packages = {cls.__module__.partition(".")[0] for cls in type(client).__mro__}
    for name in ("openai", "anthropic"):
        if name in packages:
            return importlib.import_module(f"{__name__}.{name}")
    raise TypeError(
        f"expected an openai or anthropic client, not {type(client).__name__}; "
        "with no argument, instrument() observes every client and LangChain"
    )
