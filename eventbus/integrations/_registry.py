"""Which adapters there are, and turning one on when its library is imported."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from eventbus import Undo
from eventbus._core.errors import is_interruption
from eventbus._support.log import warn
from eventbus._support.patches import Switch, is_being_imported, lock, when_imported
from eventbus.adapters import contained

_GROUP = "eventbus.adapters"
# Each bundled adapter's name, and the module whose import means that its library is in use.
_BUNDLED = {
    "openai": "openai",
    "anthropic": "anthropic",
    "groq": "groq",
    "langchain": "langchain_core",
    "google-genai": "google.genai",
    "pydantic-ai": "pydantic_ai",
    "litellm": "litellm",
    "openai-agents": "agents",
    "smolagents": "smolagents",
    "wayflow": "wayflowcore",
    "dspy": "dspy",
    "http": "eventbus",  # it waits for each HTTP client's import itself
    "threads": "eventbus",
}
# Many programs have an `agents` package of their own, which no adapter may look into.
_COMMON_NAMES = {"agents": "openai-agents"}
_ALIASES = {"langgraph": "langchain", "pydantic-ai-slim": "pydantic-ai"}


class Entry(NamedTuple):
    name: str
    library: str
    #: Returns something with `instrument()` and `uninstrument()`.
    load: Callable[[], Any]
    #: The module that `load` imports.
    module: str

    @property
    def is_installed(self) -> bool:
        try:
            if self.library in _COMMON_NAMES:
                return _is_from(_COMMON_NAMES[self.library], self.library)
            return bool(sys.modules.get(self.library) or importlib.util.find_spec(self.library))
        except (ImportError, ValueError):  # not even its namespace, or its distribution
            return False


def _is_from(distribution: str, package: str) -> bool:
    from importlib.metadata import Distribution

    folder = Path(str(Distribution.from_name(distribution).locate_file(package)))
    spec = importlib.util.find_spec(package)
    # An editable install has no such folder.
    return bool(spec and spec.origin and (not folder.is_dir() or folder.samefile(Path(spec.origin).parent)))


def bundled(name: str) -> Entry:
    module = f"eventbus.integrations.{name.replace('-', '_')}"
    return Entry(name, _BUNDLED[name], lambda: importlib.import_module(module), module)


def all_entries() -> dict[str, Entry]:
    folders = tuple((folder, os.stat(folder).st_mtime_ns) for folder in sys.path if os.path.exists(folder))
    return _added_entries(folders) | {name: bundled(name) for name in _BUNDLED}


@functools.lru_cache(maxsize=1)
def _added_entries(folders: object) -> dict[str, Entry]:
    """Reading every distribution's metadata takes milliseconds, so it is done again only when the folders change."""
    from importlib.metadata import entry_points

    points = entry_points(group=_GROUP)
    return {point.name: Entry(point.name, point.name, point.load, point.module) for point in points}


class Wish:
    """A wish to observe a library, which may not have been imported yet."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._handle: Undo | None = None
        # So that a pool's workers observe it too, should only they import it.
        self._wish = Switch(library=None if entry.name == "mcp" else entry.name).turn_on()
        wishes.append(self)

    def fulfil(self, *, quietly: bool) -> None:
        """With `quietly`, an adapter that cannot observe its library says so once and stays off."""
        try:
            if self.entry.library not in sys.modules:
                for module in {self.entry.library, self.entry.module} - sys.modules.keys():
                    when_imported(module, _after_import)
                return
            adapter = self.entry.load()  # outside the lock, which another thread's import may be waiting for
            with lock:
                if self in wishes and self._handle is None:
                    self._handle = adapter.instrument()
        except Exception as error:
            self.undo()
            if not quietly or is_interruption(error):
                raise
            reason = error if isinstance(error, RuntimeError | ImportError) else type(error).__name__
            warn("%s is not observed: %s", self.entry.name, reason, once=True)

    def undo(self) -> None:
        with lock:
            if self in wishes:
                wishes.remove(self)
            self._wish.undo()
            if self._handle:
                self._handle.undo()


#: Those that have not been undone.
wishes: list[Wish] = []


def _after_import(imported: Any) -> None:
    for wish in list(wishes):
        _, library, _, module = wish.entry
        # The adapter's own module may be what imports the library, and is then not ready until its import ends.
        is_ready = imported.__name__ == module or (imported.__name__ == library and not is_being_imported(module))
        if is_ready and library in sys.modules:
            wish.fulfil(quietly=True)


def undo_all() -> None:
    for wish in list(wishes):
        wish.undo()
    for entry in all_entries().values():
        if entry.module in sys.modules:
            with contained(f"{entry.name} to its end"):
                entry.load().uninstrument()


def instrument_libraries(libraries: str | Iterable[str]) -> Undo:
    """Observe "all" libraries or the named ones, each from when the program has imported it."""
    known = all_entries()
    if libraries == "all":
        return _wish_for([entry for entry in known.values() if entry.is_installed], quietly=True)
    if not isinstance(libraries, Iterable):
        raise TypeError(f'libraries is "all" or a list of names, not {type(libraries).__name__}')
    spellings = {_plain(spelling): entry for entry in known.values() for spelling in (entry.name, entry.library)}
    spellings |= {alias: known[name] for alias, name in _ALIASES.items()}
    entries = []
    for name in [libraries] if isinstance(libraries, str) else libraries:
        if (entry := spellings.get(_plain(name))) is None:
            advice = "; for Celery, call eventbus.integrations.celery.instrument(app)" if name == "celery" else ""
            raise ValueError(f"there is no adapter for {name!r}; the libraries are {', '.join(sorted(known))}{advice}")
        if not entry.is_installed:
            raise ModuleNotFoundError(f"cannot observe {entry.name}, which is not installed", name=entry.library)
        entries.append(entry)
    return _wish_for(entries, quietly=False)


def instrument_mcp() -> Undo:
    """MCP is not among "all" libraries, but a tool that its adapter does not see could not be stood in for."""
    module = "eventbus.integrations.mcp"
    adapter = SimpleNamespace(instrument=lambda: sys.modules[module]._keep_instrumented())
    entry = Entry("mcp", "mcp", lambda: importlib.import_module(module) and adapter, module)
    return _wish_for([entry] if entry.is_installed else [], quietly=True)


def _plain(name: object) -> str:
    return re.sub("[_.]", "-", str(name).lower())


def _wish_for(entries: list[Entry], *, quietly: bool) -> Undo:
    with ExitStack() as handles:
        for entry in entries:
            wish = Wish(entry)
            handles.callback(wish.undo)
            wish.fulfil(quietly=quietly)
        return Undo(handles.pop_all().close)
