"""Shows attrs fields to `dataclasses`, so that `@dataclass(frozen=True)` can extend an event."""

import functools
from typing import Any

import attrs

from eventbus._support.fork import lazy_import


class DataclassFields:
    def __get__(self, instance: object, owner: type) -> Any:
        return _mirror(owner).__dataclass_fields__


class DataclassParams:
    def __get__(self, instance: object, owner: type) -> Any:
        return _mirror(owner).__dataclass_params__


@functools.lru_cache(maxsize=256)
def _mirror(owner: type) -> Any:
    with lazy_import():
        import dataclasses

    mirrored = []
    for field in getattr(owner, "__attrs_attrs__", ()):
        options: dict[str, Any] = {"kw_only": field.kw_only, "init": field.init}
        if getattr(field.default, "takes_self", False):
            options["default"] = attrs.NOTHING  # filled in after __init__, when there is a self
        elif hasattr(field.default, "factory"):
            options["default_factory"] = field.default.factory
        elif field.default is not attrs.NOTHING:
            options["default"] = field.default
        mirrored.append((field.name, field.type, dataclasses.field(**options)))
    return dataclasses.make_dataclass(owner.__name__, mirrored, frozen=True)
