"""The base of events, payloads and spans."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, cast, dataclass_transform

import attrs

from eventbus._records.annotations import Hint
from eventbus._records.layout import describe, fields_of, masked_repr
from eventbus._records.masking.policy import MASKED
from eventbus._records.masking.rules import Treatment
from eventbus._records.masking.values import SelfDescribing, Walker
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


class Record(SelfDescribing):
    # Tracing keys that this class spells differently, or must always have.
    _tracing_keys: ClassVar[dict[str, str]] = {}
    # Whether the value is traced whole under one key, or as one key for each field.
    _traced_whole: ClassVar[bool] = False

    _intended_repr: ClassVar[Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A decorator may write a __repr__ that shows every field. The first instance puts this one back.
        if "_intended_repr" not in cls.__dict__:
            cls._intended_repr = cls.__dict__.get("__repr__") or getattr(cls, "_intended_repr", Record.__repr__)
            cls.__repr__ = cls._intended_repr  # type: ignore[method-assign]
        for hook in ("__post_init__", "__attrs_post_init__"):
            owner = next(base for base in cls.__mro__ if hook in vars(base))
            if not issubclass(owner, Record):  # a mixin's, which would hide ours
                setattr(cls, hook, vars(owner)[hook])
            wrap_override(cls, hook, _after_our_checks)

    @classmethod
    def _check_field(cls, name: str, hint: Hint) -> None:
        """Raise if a subclass may not have this field."""

    def _complete(self) -> None:
        """Fill in the fields that depend on other fields."""

    def _tool_names(self) -> list[str]:
        """The names of the tools that this record holds, which the program chose and a model did not."""
        names: list[str] = []
        for field, kind in _fields_with_tools(cast(Any, type(self))):
            if issubclass(type(part := getattr(self, field, None)), kind):
                names += kind._tool_names(part)
        return names

    def _check(self) -> None:
        """Do for a user's class what the bundled constructors do."""
        for field in fields_of(type(self)):
            if field.skipped_conversion:
                object.__setattr__(self, field.name, field.skipped_conversion(self, getattr(self, field.name)))
        self._complete()

    def __attrs_post_init__(self) -> None:
        self._check()
        if mixins := getattr(super(), "__attrs_post_init__", None):
            mixins()

    def __post_init__(self, *init_variables: object) -> None:
        self._check()
        if mixins := getattr(super(), "__post_init__", None):
            mixins(*init_variables)

    def _describe(self, walker: Walker, treatment: Treatment | None) -> object:
        return describe(self, walker, treatment)

    def _values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields_of(type(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields_of(type(self))  # finishes the class, whose attributes hold the defaults
        self.__dict__.update(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and type(other) is type(self) and self._values() == other._values()

    def __hash__(self) -> int:
        return hash(tuple(value for value in self._values().values() if isinstance(value, str | int)))

    def __repr__(self) -> str:
        return masked_repr(self, Walker(MASKED, tool_names=self._tool_names()))


@functools.lru_cache(maxsize=1024)
def _fields_with_tools(cls: Any) -> list[tuple[str, Any]]:
    payloads = [(field.name, field.payload) for field in fields_of(cls) if field.payload]
    return [
        (name, kind) for name, kind in payloads if getattr(kind, "_tool_names", None) not in (None, Record._tool_names)
    ]


# Set from outside, so that type checkers do not take Record for a dataclass.
setattr(Record, "__dataclass_fields__", DataclassFields())  # noqa: B010
setattr(Record, "__dataclass_params__", DataclassParams())  # noqa: B010
# These two make a record without its constructor.
new_object, set_dict = object.__new__, vars(Record)["__dict__"].__set__


def wrap_override(cls: type, name: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap a method that a user's class defines, once, though slotted classes are built twice."""
    kept_as = f"_unwrapped_{name}"
    if name in cls.__dict__ and kept_as not in cls.__dict__:
        method = cls.__dict__[name]
        # When attrs rebuilds a class, it repairs super() only in the functions that it finds there.
        setattr(cls, kept_as, method)
        setattr(cls, name, wrap(method))


def _after_our_checks(theirs: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(theirs)
    def post_init(self: Record, *init_variables: object) -> None:
        self._check()
        theirs(self, *init_variables)

    return post_init


@dataclass_transform(frozen_default=True, field_specifiers=(attrs.field,))
class Payload(Record):
    # Whether a public, optional field of this class is still traced as one key for each field.
    _always_flat: ClassVar[bool] = False
    # Whether a mapping is the first field's value. Otherwise it holds the fields by name.
    _holds_mapping: ClassVar[bool] = False

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        """Return `value` as this class: a bare value stands for the first field."""
        if issubclass(type(value), cls):
            return cast(Self, value)
        if type(value) not in (str, list) and not cls._holds_mapping and issubclass(type(value), Mapping):
            return cls._from_mapping(value)
        return cls(value)  # type: ignore[call-arg]

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        return cls(**fields)

    def _with(self, **changes: Any) -> Self:
        return type(self)(**self._values() | changes)
