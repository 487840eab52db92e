"""Optional libraries: importing one, waiting for its import, and whether it is new enough."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import Any

from eventbus._support.fork import lazy_import

_awaited: set[tuple[str, object]] = set()


def require(module: str, library: str, purpose: str) -> Any:
    try:
        with lazy_import():
            return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # the library is there, and something that it needs is not
        raise ModuleNotFoundError(
            f"{purpose} needs the {library} library: pip install {library}", name=module
        ) from None


def when_imported(module: str, action: Callable[[Any], None]) -> None:
    """Call `action` with a module now, or else once when the program imports it. That cannot be taken back."""

    def act(imported: Any) -> None:
        _awaited.discard((module, action))
        action(imported)

    if imported := sys.modules.get(module):
        action(imported)
    elif (module, action) not in _awaited and _is_installed(module.partition(".")[0]):
        with lazy_import():
            import wrapt

        _awaited.add((module, action))
        wrapt.register_post_import_hook(act, module)


@functools.cache
def _is_installed(package: str) -> bool:
    return package in sys.modules or importlib.util.find_spec(package) is not None


def check_release(library: str, version: str, floor: str) -> None:
    if _numbers(version) < _numbers(floor):
        raise RuntimeError(f"cannot observe {library} {version}: upgrade it to {floor} or later")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
