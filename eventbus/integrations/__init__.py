"""Adapters for other libraries. Each library is an optional extra, imported only when it is used."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Literal

from eventbus import Undo
from eventbus._support.patches import default_observing
from eventbus.integrations import _registry

__all__ = ["instrument", "uninstrument"]


_OUTSIDE_BLOCKS = ("allow", "warn", "refuse")
#: The handles of the options that are on, for `uninstrument()`.
_options: list[Undo] = []
_all_entries = _registry.all_entries  # for `eventbus doctor`


def instrument(
    client: object = None,
    *,
    libraries: str | Iterable[str] | None = None,
    ask_for_usage: bool | None = None,
    outside_blocks: Literal["allow", "warn", "refuse"] = "allow",
) -> Undo:
    """Observe every library, or only `libraries`, or one `openai` or `anthropic` client.

    It imports none: a library that the program imports later is observed from then on. However often it is called,
    a request is reported once. That lasts until every handle is undone.

    Chat Completions streams are asked for their usage on the hosts that are known to accept that, or with
    `ask_for_usage` on all or none. `outside_blocks` is what happens to a model call that no block hears. Both hold for
    every HTTP client in the process.
    """
    handle = _instrument(client, libraries, ask_for_usage, outside_blocks)
    default_observing.is_decided = True
    return handle


def _instrument(
    client: object = None,
    libraries: str | Iterable[str] | None = None,
    ask_for_usage: bool | None = None,
    outside_blocks: str = "allow",
    with_mcp: bool = False,
) -> Undo:
    """For our own features too, whose use of it is not the program's choice."""
    if client is not None and libraries is not None:
        raise TypeError("pass either a client or libraries=, not both")
    if outside_blocks not in _OUTSIDE_BLOCKS:
        raise ValueError(f"outside_blocks must be 'allow', 'warn' or 'refuse', not {outside_blocks!r}")
    if not isinstance(ask_for_usage, bool | None):
        raise TypeError(f"ask_for_usage is True or False, not {type(ask_for_usage).__name__}")
    with ExitStack() as handles:
        if client is not None:
            handles.enter_context(_adapter_for(client).instrument(client))
        else:
            handles.enter_context(_registry.instrument_libraries("all" if libraries is None else libraries))
        if with_mcp:
            handles.enter_context(_registry.instrument_mcp())
        if ask_for_usage is not None or outside_blocks != "allow":
            from eventbus._wire import switches

            wanted = {
                switches.always_asking: ask_for_usage is True,
                switches.never_asking: ask_for_usage is False,
                switches.warning_outside: outside_blocks == "warn",
                switches.refusing_outside: outside_blocks == "refuse",
            }
            _options.extend(handles.enter_context(switches.turn_on(switch)) for switch in wanted if wanted[switch])
        return Undo(handles.pop_all().close)


def uninstrument(client: object = None) -> None:
    """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
    default_observing.is_decided = True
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
        "with no argument, instrument() observes every library"
    )
