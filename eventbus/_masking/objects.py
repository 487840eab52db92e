"""Reads other libraries' objects without importing those libraries."""

import os
from types import SimpleNamespace
from typing import Any


def declared_fields(value: Any) -> list[tuple[str, bool]] | None:
    """The fields of a structured object, each with whether its repr() shows it."""
    kind = type(value)
    if hasattr(kind, "__attrs_attrs__"):
        return [(field.name, field.repr is True) for field in kind.__attrs_attrs__]
    if hasattr(kind, "__dataclass_fields__"):
        import dataclasses

        return [(field.name, field.repr) for field in dataclasses.fields(value)]
    if hasattr(kind, "__pydantic_validator__") and hasattr(kind, "model_fields"):
        declared = [(name, field.repr) for name, field in kind.model_fields.items()]
        return declared + [(name, True) for name in value.__pydantic_extra__ or ()]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return [(name, True) for name in kind._fields]
    if isinstance(value, SimpleNamespace):
        return [(name, True) for name in list(vars(value))]
    return None


def as_text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(type(value), "isoformat"):
        return str(value.isoformat())
    if type(value).__module__ in ("decimal", "fractions", "uuid", "ipaddress", "datetime"):
        return str(value)
    return repr(value)
