"""Imports an optional library, or says which one is missing."""

import importlib
from typing import Any


def require(module: str, library: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise  # the library is there, and something that it needs is not
        raise ModuleNotFoundError(
            f"{purpose} needs the {library} library: pip install {library}", name=module
        ) from None
