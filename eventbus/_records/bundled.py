"""Defines the bundled classes: frozen attrs classes with checks from their annotations.

attrs takes half a millisecond for each, and a program uses few of the sixty, so a class is
finished only when it is first instantiated, extended or inspected.
"""

import threading
from typing import Any, TypeVar

import attrs

from eventbus._records.annotations import read_hint
from eventbus._records.constructor import compile_constructor
from eventbus._records.converters import converter_for
from eventbus._records.record import Record

_Class = TypeVar("_Class", bound=type)
_Record = TypeVar("_Record")
_lock = threading.RLock()


def bundled(cls: _Class) -> _Class:
    def finish_and_initialize(self: object, /, *args: object, **kwargs: object) -> None:
        _finish(cls)
        vars(cls)["__init__"](self, *args, **kwargs)

    stand_ins = {
        "__init__": finish_and_initialize,
        "__attrs_attrs__": _Unfinished(cls, "__attrs_attrs__"),
        "__signature__": _Unfinished(cls, "__signature__"),
    }
    for name, stand_in in stand_ins.items():
        setattr(cls, name, stand_in)
    return cls


class _Unfinished:
    def __init__(self, cls: type, attribute: str) -> None:
        self._cls = cls
        self._attribute = attribute

    def __get__(self, instance: object, owner: type) -> object:
        _finish(self._cls)
        return getattr(self._cls, self._attribute)


def _finish(cls: Any) -> None:
    with _lock:
        if not isinstance(vars(cls)["__attrs_attrs__"], _Unfinished):
            return
        attrs.frozen(
            cls,
            slots=False,  # a frozen class fills its __dict__ far faster than its slots
            kw_only=getattr(cls, "_keyword_only", False),
            init=False,
            eq=False,
            repr=False,
            field_transformer=_with_converters,
        )
        cls.__init__ = compile_constructor(cls)
        cls.__signature__ = None  # which sends `inspect` to __init__


def _with_converters(cls: type, fields: list[Any]) -> list[Any]:
    def with_converter(field: Any) -> Any:
        return field.evolve(converter=converter_for(f"{cls.__name__}.{field.name}", read_hint(field.type)))

    return [field if field.inherited else with_converter(field) for field in fields]


def trusted(cls: type[_Record], values: dict[str, Any]) -> _Record:
    """Build a record from values that need no check. Constant defaults may be left out."""
    cls.__signature__  # type: ignore[attr-defined]  # noqa: B018  (reading it finishes the class)
    record = _new(cls)
    _set_dict(record, values)
    return record


_new, _set_dict = object.__new__, vars(Record)["__dict__"].__set__
