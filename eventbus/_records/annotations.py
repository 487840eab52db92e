"""The marks that a field's annotation can carry, and how to read them."""

import builtins
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeAlias, TypeVar

_Held = TypeVar("_Held")

PUBLIC = "public"
SPARSE = "left out of tracing dicts when None or EMPTY"
FRAGMENT = "may hold part of a secret, which redaction cannot recognise"
TOOL_NAME = "a model may have made it up, so it is content unless its event holds a tool of that name"

Public: TypeAlias = Annotated[_Held, PUBLIC]


class Key(NamedTuple):
    """The field's tracing key, where that is not its name."""

    name: str


class Convert(NamedTuple):
    """Replaces the conversion that the field's type implies."""

    function: Callable[[Any], Any]


def copy_container(value: Any) -> object:
    # By type(), because isinstance() raises for a dead proxy and wakes a lazy one.
    kind = type(value)
    return dict(value) if issubclass(kind, dict) else list(value) if issubclass(kind, list) else value


# Anything. A dict or list is copied one level deep, so that later changes do not rewrite the past.
Copied: TypeAlias = Annotated[Any, Convert(copy_container)]

if TYPE_CHECKING:

    class Accepts(Generic[_Held]):
        """Tells a type checker that the constructor also takes shorthands for what the attribute holds.

        They are `Any` because mypy gives a frozen subclass's inherited attributes the constructor's type.
        """

        def __get__(self, instance: object, owner: object) -> _Held: ...
        def __set__(self, instance: object, value: _Held | Any) -> None: ...

else:

    class Accepts:
        def __class_getitem__(cls, held):
            return held


class Hint(NamedTuple):
    type: Any
    optional: bool
    marks: tuple[object, ...]

    def mark(self, kind: "builtins.type[_Held]") -> _Held | None:
        return next((mark for mark in self.marks if isinstance(mark, kind)), None)


def read_hint(annotation: Any) -> Hint:
    """Split an annotation into its type, whether it allows None, and its marks."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        inner = read_hint(arguments[0])
        return inner._replace(marks=inner.marks + arguments[1:])
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and type(None) in arguments:
        return read_hint(arguments[arguments[0] is type(None)])._replace(optional=True)
    return Hint(annotation, False, ())


def own_annotations(cls: type) -> dict[str, Any]:
    """The class's own instance annotations, each resolved if it can be and `Any` if not."""
    if sys.version_info >= (3, 14):
        import annotationlib

        written = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    else:
        written = inspect.get_annotations(cls)
    return {name: _resolve(cls, hint) for name, hint in written.items() if not _is_pseudo_field(hint)}


def _is_pseudo_field(annotation: object) -> bool:
    if isinstance(annotation, str):
        name = annotation.partition("[")[0].rpartition(".")[2]
        return name in ("ClassVar", "InitVar", "KW_ONLY")
    is_class_variable = (typing.get_origin(annotation) or annotation) is typing.ClassVar
    return is_class_variable or type(annotation).__module__ == "dataclasses"


def _resolve(cls: type, annotation: object) -> Any:
    if not isinstance(annotation, str):
        return annotation
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"field": annotation})
    try:
        return typing.get_type_hints(holder, module, include_extras=True)["field"]
    except Exception:  # a name that exists only for the type checker, or only inside a function
        return Any
