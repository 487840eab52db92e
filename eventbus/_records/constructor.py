"""Writes the `__init__` of the bundled classes.

It does what attrs' own would, at about half the cost: a value that already has its field's type
skips the converter, and a constant default is a class attribute that no instance has to store.
"""

import typing
from collections.abc import Mapping
from typing import Any

import attrs

from eventbus._records.annotations import Convert, read_hint
from eventbus._records.layout import fields_of

# Field metadata: a statement that stores the default in `values`, and the globals that it needs.
INLINE_DEFAULT = "eventbus.inline_default"


def _has_factory(field: Any) -> bool:
    return hasattr(field.default, "factory")


def _refuse_unknown(cls: type, names: dict[str, object]) -> None:
    known = [field.name for field in fields_of(cls)]  # raises first if a subclass lacks its decorator
    if names:
        raise TypeError(f"{cls.__name__} has no field {next(iter(names))!r}; its fields are {', '.join(known)}")


def compile_constructor(cls: Any, twin: Any) -> Any:
    # Fields may shadow builtins such as `type`, so the generated code uses none by its usual name.
    names: dict[str, Any] = {
        "UNSET": attrs.NOTHING,
        "CLASS": cls,
        "TYPE": type,
        "DICT": dict,
        "REFUSE": _refuse_unknown,
    }
    parameters = ["*"] if attrs.fields(twin)[0].kw_only else []
    body = ["if unknown or TYPE(self) is not CLASS: REFUSE(TYPE(self), unknown)", "values = self.__dict__"]
    for field in attrs.fields(twin):
        name, value = field.name, field.name
        if field.converter:
            hint = read_hint(field.type)
            names[f"convert_{name}"], names[f"type_of_{name}"] = field.converter, hint.type
            value = f"{name} if TYPE({name}) is type_of_{name} else convert_{name}({name})"
            if hint.mark(Convert) and not hasattr(hint.type, "_coerce"):  # it may check more than the type
                value = f"convert_{name}({name})"
            if typing.get_origin(hint.type) is Mapping and not hint.mark(Convert):
                value = f"{name}.copy() if TYPE({name}) is DICT else convert_{name}({name})"
        store = f"values[{name!r}] = {value}"
        if field.default is attrs.NOTHING:
            parameters.append(name)
            body.append(store)
            continue
        parameters.append(f"{name}=UNSET")
        body.append(f"if {name} is not UNSET: {store}")
        if INLINE_DEFAULT in field.metadata:
            statement, needed = field.metadata[INLINE_DEFAULT]
            names.update(needed)
            body.append(f"else: {statement}")
        elif _has_factory(field):
            names[f"make_{name}"] = field.default.factory
            body.append(f"else: values[{name!r}] = make_{name}()")
        elif not field.inherited:
            setattr(cls, name, field.default)
    if cls._complete.__qualname__ != "Record._complete":
        body.append("self._complete()")
    source = f"def __init__(self, {', '.join(parameters)}, **unknown):\n    " + "\n    ".join(body)
    exec(compile(source, f"<constructor of {cls.__name__}>", "exec"), names)  # built from our own field names only
    names["__init__"].__qualname__ = f"{cls.__name__}.__init__"
    names["__init__"].__wrapped__ = twin.__attrs_init__  # for the signature
    return names["__init__"]
