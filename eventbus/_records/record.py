"""The base of events, payloads and spans, with one view of its fields, whether attrs or dataclasses declared them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, cast, dataclass_transform

import attrs

from eventbus._records.annotations import FRAGMENT, PUBLIC, SPARSE, TOOL_NAME, Hint, Key, own_annotations, read_hint
from eventbus._records.masking.exceptions import type_name
from eventbus._records.masking.policy import MASK, MASKED, SelfDescribing, Treatment, Walker, Withheld, is_plain
from eventbus._support.fork import lazy_import


class FrozenDict(dict[str, Any]):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("this mapping is read-only; for a span's metadata, pass metadata= to a child span")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]  # so that a dataclass takes it as a default
        return hash(frozenset(self))

    def __reduce__(self) -> str | tuple[type, tuple[dict[str, Any]]]:
        return "EMPTY" if self is EMPTY else (FrozenDict, (dict(self),))


# A sparse field that holds this is left out of tracing dicts, as one that holds None is.
EMPTY = FrozenDict()


class Field(NamedTuple):
    name: str
    key: str
    hint: Hint
    public: bool
    sparse: bool
    # Whether redaction cannot be trusted with it: a stream's chunk, or a field declared with repr=False.
    fragment: bool
    # Returns the default. None for a required field.
    default: Callable[[], Any] | None
    # The check of the bundled class that declared the field, if one did.
    converter: Callable[[Any], Any] | None
    # Inherited converters and validators that the class's own __init__ does not run.
    skipped_conversion: Callable[[Any, Any], Any] | None
    # The field's class, if that is a payload or a span, whose own fields say what is public.
    payload: Any


def fields_of(cls: Any) -> tuple[Field, ...]:
    """Also checks a user's class and makes its repr safe, when its first instance is made."""
    fields: tuple[Field, ...] | None = cls.__dict__.get("_fields")
    if fields is None:
        fields = _read_fields(cls)
        cls.__repr__ = cls._intended_repr
        cls._fields = fields
    return fields


def _read_fields(cls: Any) -> tuple[Field, ...]:
    decorated = next(base for base in cls.__mro__ if {"__attrs_attrs__", "__dataclass_fields__"} & vars(base).keys())
    is_dataclass = "__attrs_attrs__" not in vars(decorated)
    if is_dataclass:
        import dataclasses

        declared: dict[str, Any] = {field.name: field for field in dataclasses.fields(cls)}
    else:
        declared = {field.name: field for field in cls.__attrs_attrs__}

    annotations: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    converters: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        own = own_annotations(base)
        annotations.update(own)
        if issubclass(base, SelfDescribing) and (lost := own.keys() - declared.keys()):
            raise TypeError(
                f"{base.__name__}.{min(lost)} is not a field of {cls.__name__}. Decorate each event class that adds "
                "fields with @attrs.frozen or @dataclass(frozen=True), and extend a dataclass only with dataclasses."
            )
        for field in attrs.fields(base) if "__attrs_attrs__" in vars(base) else ():
            inherited[field.name] = field
            if base.__module__.startswith("eventbus."):
                converters[field.name] = field.converter

    fields = []
    for name, field in declared.items():
        hint = read_hint(annotations.get(name, Any))
        cls._check_field(name, hint)
        converter = converters.get(name)
        skipped: Callable[[Any, Any], Any] | None = None
        if is_dataclass and name in inherited:
            skipped = functools.partial(_convert_as_attrs, inherited[name], converter)
        elif converter and field.converter is not converter:
            skipped = functools.partial(_convert_as_attrs, None, converter)
        key = hint.mark(Key)
        flags = (PUBLIC in hint.marks, SPARSE in hint.marks, FRAGMENT in hint.marks or not field.repr)
        payload = hint.type if isinstance(hint.type, type) and hasattr(hint.type, "_coerce") else None
        fields.append(
            Field(name, key.name if key else name, hint, *flags, _default_of(field), converter, skipped, payload)
        )
    return tuple(fields)


def _convert_as_attrs(field: Any, bundled_converter: Any, instance: object, value: Any) -> Any:
    if field is not None and value is attrs.NOTHING:
        value = field.default.factory(instance)
    if field is not None and field.converter and field.converter is not bundled_converter:
        own = field.converter
        takes = [(instance, "takes_self"), (field, "takes_field")]
        value = getattr(own, "converter", own)(value, *(extra for extra, flag in takes if getattr(own, flag, False)))
    if bundled_converter:
        value = bundled_converter(value)
    if field is not None and field.validator:
        field.validator(instance, field, value)
    return value


def _default_of(field: Any) -> Callable[[], Any] | None:
    factory = getattr(field, "default_factory", None) or getattr(field.default, "factory", None)
    if callable(factory):
        return None if getattr(field.default, "takes_self", False) else factory
    is_missing = field.default is attrs.NOTHING or type(field.default).__module__ == "dataclasses"
    return None if is_missing else lambda: field.default


def is_masked(value: object) -> bool:
    """Whether this field, or this prompt, message or completion, of a rebuilt event was masked."""
    while getattr(type(value), "_traced_whole", False):
        value = getattr(value, fields_of(type(value))[0].name)
    return type(value) is Withheld


def _is_public(field: Field, value: object, walker: Walker) -> bool:
    return field.public or (TOOL_NAME in field.hint.marks and value in walker.tool_names)


def describe(record: Any, walker: Walker, treatment: Treatment | None) -> object:
    """A record inside another value, as a nested dict."""
    if is_masked(record):
        return MASK
    described, own = {}, treatment or walker.policy.content
    for field in fields_of(type(record)):
        value = getattr(record, field.name, None)
        if field.sparse and (value is None or value is EMPTY):
            continue
        is_public = _is_public(field, value, walker)
        if is_public and type(value) is str and len(value) <= 32 and walker.policy._keeps_plain and is_plain(value):
            described[field.key] = value  # a role or an id, which is worth keeping even past the text limit
        elif is_public or (field.payload and treatment is None):
            described[field.key] = walker.entry(field.key, value, treatment if field.payload else None)
        else:
            described[field.key] = walker.entry(field.key, value, "mask" if field.fragment and own == "redact" else own)
    return described


def masked_repr(record: Any, walker: Walker) -> str:
    shown = []
    for field in fields_of(type(record)):
        value: Any = getattr(record, field.name, None)
        if value is None or (field.sparse and value is EMPTY):
            continue
        if field.payload and issubclass(type(value), field.payload):
            text = masked_repr(value, walker)
        elif issubclass(type(value), BaseException):
            text = f"{type_name(value)}({MASK!r})"
        else:
            text = repr(walker.convert(value, None if _is_public(field, value, walker) else "mask"))
        shown.append(f"{field.name}={text}")
    return f"{type(record).__name__}({', '.join(shown)})"


class _Mirrored(NamedTuple):
    """An attribute that `dataclasses` looks for on a base class, taken from a dataclass with the same fields."""

    name: str

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(_mirror(owner), self.name)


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
for _name in ("__dataclass_fields__", "__dataclass_params__"):
    setattr(Record, _name, _Mirrored(_name))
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
        # A bundled class holds its own constant defaults, which then need no check.
        own = vars(self) if type(self).__module__.startswith("eventbus.") else self._values()
        return type(self)(**{name: value for name, value in own.items() if name[0] != "_"} | changes)
