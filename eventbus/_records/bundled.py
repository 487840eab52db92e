"""Defines the bundled classes: frozen attrs classes whose `__init__` and checks come from their annotations.

The `__init__` does what attrs' own would at about half the cost: a value that already has its field's type skips the
converter, and a constant default is a class attribute. attrs takes half a millisecond for each class, and a program
uses few of the sixty, so a class is finished only when it is first instantiated, extended or inspected.
"""

import atexit
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from eventbus._records.annotations import Convert, converter_for, own_annotations, read_hint
from eventbus._records.record import fields_of, new_object, set_dict

# Field metadata: a statement that stores the default in `values`, and the globals that it needs.
INLINE_DEFAULT = "eventbus.inline_default"


def _refuse(cls: type, names: dict[str, object]) -> None:
    known = [field.name for field in fields_of(cls)]  # raises first if a subclass lacks its decorator
    if names:
        raise TypeError(f"{cls.__name__} has no field {next(iter(names))!r}; its fields are {', '.join(known)}")


def compile_constructor(cls: Any, twin: Any) -> Any:
    # Fields may shadow builtins such as `type`, so the generated code uses none by its usual name.
    names: dict[str, Any] = {"UNSET": attrs.NOTHING, "CLASS": cls, "TYPE": type, "DICT": dict, "REFUSE": _refuse}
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
        elif hasattr(field.default, "factory"):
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


_Class = TypeVar("_Class", bound=type)
_Record = TypeVar("_Record")
_FROM_ATTRS = ("__setattr__", "__delattr__", "__match_args__", "__replace__", "__attrs_props__")
_declarations: dict[type, dict[str, Any]] = {}
_twins: dict[type, type] = {}


def bundled(cls: _Class) -> _Class:
    def finish_and_initialize(self: object, /, *args: object, **kwargs: object) -> None:
        _finish(cls)
        vars(cls)["__init__"](self, *args, **kwargs)

    annotations = own_annotations(cls)
    defaults = {name: vars(cls)[name] for name in annotations if name in vars(cls)}
    _declarations[cls] = {"__annotations__": annotations, "__module__": cls.__module__, **defaults}
    for name in defaults:
        delattr(cls, name)
    setattr(cls, "__init__", finish_and_initialize)  # noqa: B010
    for name in ("__attrs_attrs__", "__signature__"):
        setattr(cls, name, _Unfinished(cls, name))
    return cls


class _Unfinished:
    def __init__(self, cls: type, attribute: str) -> None:
        self._cls = cls
        self._attribute = attribute

    def __get__(self, instance: object, owner: type) -> object:
        _finish(self._cls)
        return None if self._attribute == "__signature__" else self._cls.__attrs_attrs__  # type: ignore[attr-defined]


def _finish(cls: Any) -> None:
    """Takes no lock, and each step can be repeated, so a fork, an interrupt or a finalizer may come at any point."""
    if not isinstance(vars(cls)["__attrs_attrs__"], _Unfinished):
        return
    twin = _twin_of(cls)
    for name, member in vars(twin).items():
        if name in _FROM_ATTRS:
            setattr(cls, name, member)
    cls.__init__ = compile_constructor(cls, twin)
    cls.__attrs_attrs__ = twin.__attrs_attrs__
    cls.__signature__ = None  # which sends `inspect` to __init__


def _finish_all() -> None:
    """Generators are closed after this, when attrs can no longer work, and their spans must still end."""
    for cls in list(_declarations):
        fields_of(cls)


def _twin_of(cls: type) -> Any:
    """A plain class with the same fields. attrs takes a class apart as it works, so it gets this one."""
    if cls not in _twins:
        parents = [base for base in cls.__bases__ if base in _declarations]
        for parent in parents:
            _finish(parent)
        twin: Any = attrs.frozen(
            type(cls.__name__, tuple(map(_twin_of, parents)), dict(_declarations[cls])),
            slots=False,  # a frozen class fills its __dict__ far faster than its slots
            kw_only=getattr(cls, "_keyword_only", False),
            init=False,
            eq=False,
            repr=False,
            field_transformer=lambda cls, fields: [_with_converter(cls, field) for field in fields],
        )
        if len(_twins) == 1:  # the import finishes one class, so this is the first that the program uses
            atexit.register(_finish_all)
        _twins.setdefault(cls, twin)
    return _twins[cls]


def _with_converter(cls: type, field: Any) -> Any:
    label = f"{cls.__name__}.{field.name}"
    return field if field.inherited else field.evolve(converter=converter_for(label, read_hint(field.type)))


def trusted(cls: type[_Record], values: dict[str, Any]) -> _Record:
    """Build a record from values that need no check. Constant defaults may be left out."""
    cls.__signature__  # type: ignore[attr-defined]  # noqa: B018  (reading it finishes the class)
    record = new_object(cls)
    set_dict(record, values)
    return record
