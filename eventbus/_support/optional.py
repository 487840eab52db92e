"""Imports an optional library, or says which one is missing."""

import importlib
from typing import Any

from eventbus._support.fork import lazy_import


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
