"""Adapters for other libraries. Each library is an optional extra, imported only when it is used."""

from collections.abc import Iterable
from typing import Any

from eventbus import Undo
from eventbus.integrations import _registry

__all__ = ["instrument", "uninstrument"]


def instrument(client: object = None, *, libraries: str | Iterable[str] | None = None) -> Undo:
    """Observe one `openai` or `anthropic` client, or else `libraries`: "all", or a list of names.

    `libraries` imports nothing: one that the program imports later is observed from then on. With no argument,
    this imports and observes the installed SDKs and LangChain. However often it is called, a request is reported
    once. That lasts until every handle is undone.
    """
    if client is not None and libraries is not None:
        raise TypeError("pass either a client or libraries=, not both")
    if client is not None:
        undo: Undo = _adapter_for(client).instrument(client)
        return undo
    if libraries is None:
        return _registry.instrument_installed(("openai", "anthropic", "langchain"))
    return _registry.instrument_libraries(libraries)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    if client is None:
        _registry.undo_all()
    else:
        _adapter_for(client).uninstrument(client)


def _adapter_for(client: object) -> Any:
    packages = {cls.__module__.partition(".")[0] for cls in type(client).__mro__}
    for name in ("openai", "anthropic"):
        if name in packages:
            return _registry.bundled(name).load()
    raise TypeError(
        f"expected an openai or anthropic client, not {type(client).__name__}; "
        'with no argument, instrument() observes every client and LangChain, and libraries="all" the rest'
    )
