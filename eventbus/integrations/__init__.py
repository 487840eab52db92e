"""Adapters for other libraries. Each library is an optional extra, imported only when it is used."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Literal

from eventbus import Undo
from eventbus.integrations import _registry

__all__ = ["instrument", "uninstrument"]


_OUTSIDE_BLOCKS = ("allow", "warn", "refuse")
#: The handles of the options that are on, for `uninstrument()`.
_options: list[Undo] = []


def instrument(
    client: object = None,
    *,
    libraries: str | Iterable[str] | None = None,
    ask_for_usage: bool = False,
    outside_blocks: Literal["allow", "warn", "refuse"] = "allow",
) -> Undo:
    """Observe one `openai` or `anthropic` client, or else `libraries`: "all", or a list of names.

    `libraries` imports nothing: one that the program imports later is observed from then on. With no argument,
    this imports and observes the installed SDKs and LangChain. However often it is called, a request is reported
    once. That lasts until every handle is undone.

    `ask_for_usage` makes a Chat Completions stream report its usage. `outside_blocks` is what happens to a model call
    that no block hears. Both hold for every HTTP client in the process.
    """
    if client is not None and libraries is not None:
        raise TypeError("pass either a client or libraries=, not both")
    if outside_blocks not in _OUTSIDE_BLOCKS:
        raise ValueError(f"outside_blocks must be 'allow', 'warn' or 'refuse', not {outside_blocks!r}")
    if not isinstance(ask_for_usage, bool):
        raise TypeError(f"ask_for_usage is True or False, not {type(ask_for_usage).__name__}")
    with ExitStack() as handles:
        if client is not None:
            handles.enter_context(_adapter_for(client).instrument(client))
        elif libraries is None:
            handles.enter_context(_registry.instrument_installed(("openai", "anthropic", "langchain")))
        else:
            handles.enter_context(_registry.instrument_libraries(libraries))
        if ask_for_usage or outside_blocks != "allow":
            from eventbus._wire import switches

            wanted = {
                switches.asking_for_usage: ask_for_usage,
                switches.warning_outside: outside_blocks == "warn",
                switches.refusing_outside: outside_blocks == "refuse",
            }
            _options.extend(handles.enter_context(switches.turn_on(switch)) for switch in wanted if wanted[switch])
        return Undo(handles.pop_all().close)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    if client is None:
        _registry.undo_all()
        while _options:
            _options.pop().undo()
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
