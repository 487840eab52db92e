"""How a run reaches a new interpreter: through its environment."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from eventbus._support.patches import Patches

#: Set only for the program itself.
_SETTINGS = "EVENTBUS_RUN_SETTINGS"
#: Set for its children: their ticket, and a file in which each one that goes unheard says why.
TICKET, UNHEARD = "EVENTBUS_RUN_TICKET", "EVENTBUS_RUN_UNHEARD"

_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# With any of these options, an interpreter does not import our start-up module.
_ISOLATING = re.compile(r"-[bBdOPqsuv]*[EIS]")


class Settings(NamedTuple):
    record: str | None
    page: str | None
    budget: str | None
    prints: bool
    masking: str
    #: By model, the arguments of its `Price`.
    prices: dict[str, dict[str, str]]


def _environment_with(given: Mapping[Any, Any], variables: dict[str, str]) -> dict[str, str]:
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()} | variables
    paths = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_BOOT_FOLDER, *paths]))
    return environment


def environment_for(settings: Settings) -> dict[str, str]:
    return _environment_with(os.environ, {_SETTINGS: json.dumps(settings)})


def take_settings() -> Settings | None:
    text = os.environ.pop(_SETTINGS, None)
    return Settings(*json.loads(text)) if text else None


def follow_subprocesses(patches: Patches) -> None:
    """Pass the run on to an interpreter that is given an environment of its own, as an MCP server is."""
    variables = {name: os.environ[name] for name in (TICKET, UNHEARD)}

    def make_wrapper(original: Callable[..., None]) -> Callable[..., None]:
        def start(process: object, args: Any, *rest: Any, **options: Any) -> None:
            words = [os.fsdecode(word) for word in args if _is_word(word)] if isinstance(args, list | tuple) else []
            if words and _PYTHON.fullmatch(os.path.basename(words[0])):
                if flag := _isolating_flag(words[1:]):
                    _note_unheard(variables[UNHEARD], f"{words[0]} was started with {flag}")
                elif isinstance(given := options.get("env"), Mapping):
                    options["env"] = _environment_with(given, variables)
            original(process, args, *rest, **options)

        return start

    patches.wrap(subprocess.Popen, "__init__", make_wrapper)


def _is_word(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _isolating_flag(arguments: list[str]) -> str | None:
    for word in arguments:
        if not word.startswith("-") or word.startswith(("-c", "-m")):
            break
        if found := _ISOLATING.match(word):
            return found[0]
    return None


def _note_unheard(path: str, reason: str) -> None:
    if os.access(path, os.W_OK):  # the program removes the file as it ends
        with open(path, "a") as file:
            file.write(f"{reason}\n")
