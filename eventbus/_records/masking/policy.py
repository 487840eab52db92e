"""A policy says which tracing keys a destination may see, and a walker turns any value into strict JSON data by it."""

import binascii
import functools
import math
import os
import re
from collections import UserString
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from enum import Enum
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Final, Literal

from eventbus._support.fork import lazy_import

if TYPE_CHECKING:
    from eventbus._records.masking.redactor import Redactor

Treatment = Literal["mask", "redact", "keep"]
_Patterns = Mapping[str, str | re.Pattern[str]]
MASK: Final = "** MASKED **"
#: A key in the `__dict__` of an event that a worker has sent through a policy, which may have changed its content.
MAY_BE_MASKED: Final = "_may_be_masked"
# Python refuses to print integers of more than 640 digits under its strictest setting.
_MAX_INTEGER_BITS = 2048
TRUNCATED = "[TRUNCATED: "
_SCALARS = (str, int, float, bytes, bytearray, memoryview)
_CONTAINERS = (dict, list, tuple)
#: Clear text up to this length skips the limits, which keeps the usual name or id cheap.
SHORT = 1024
# Too short for a credential, or a provider's id. Each id is new, so no cache would spare it the search.
_NEEDS_NO_SEARCH = re.compile(r"[\w. -]{0,14}|[0-9a-f-]+|(?:call|chatcmpl|msg|resp|toolu)[-_][A-Za-z0-9]+")


class MaskingPolicy:
    """How content leaves the process. Start from `MASKED`, `REDACTED` or `UNMASKED`, and `derive`."""

    def __init__(self, content: Treatment = "mask") -> None:
        if content not in ("mask", "redact", "keep"):
            raise ValueError(f"content must be 'mask', 'redact' or 'keep', not {content!r}")
        self._content: Treatment = content
        self._by_key: dict[str, Treatment] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._secrets: tuple[str, ...] = ()
        self._secret_keys: tuple[str, ...] = ()
        self._allowed_keys: tuple[str, ...] = ()
        self._allowed_kinds: tuple[str, ...] = ()
        self._limits = {"max_depth": 64, "max_values": 200_000, "max_text": 8 * 1024 * 1024}
        self._redactors: dict[Treatment | None, Redactor | None] = {}

    @property
    def content(self) -> Treatment:
        """What happens to content that no rule names."""
        return self._content

    def derive(
        self,
        *,
        reveal: Iterable[str] = (),
        redact: Iterable[str] = (),
        hide: Iterable[str] = (),
        patterns: _Patterns | None = None,
        secrets: Iterable[str] = (),
        secret_keys: Iterable[str] = (),
        allow_keys: Iterable[str] = (),
        allow_kinds: Iterable[str] = (),
        max_depth: int | None = None,
        max_values: int | None = None,
        max_text: int | None = None,
    ) -> "MaskingPolicy":
        """Return a policy with these rules added.

        `reveal`, `redact` and `hide` name tracing keys, or dotted paths into their values, and cover all below.
        `patterns`, `secrets` and `secret_keys` apply to all content that is kept, revealed keys too.
        `allow_keys` and `allow_kinds` exempt key names and kinds of data from the built-in rules.
        """
        derived = MaskingPolicy(self._content)
        derived._by_key = {
            **self._by_key,
            **dict.fromkeys(_strings("reveal", reveal), "keep"),
            **dict.fromkeys(_strings("redact", redact), "redact"),
            **dict.fromkeys(_strings("hide", hide), "mask"),
        }
        derived._patterns = {**self._patterns, **_compiled(patterns or {})}
        derived._secrets = self._secrets + _strings("secrets", secrets)
        derived._secret_keys = self._secret_keys + _strings("secret_keys", secret_keys)
        derived._allowed_keys = self._allowed_keys + _strings("allow_keys", allow_keys)
        derived._allowed_kinds = self._allowed_kinds + _known_kinds(_strings("allow_kinds", allow_kinds))
        for name, limit in (("max_depth", max_depth), ("max_values", max_values), ("max_text", max_text)):
            if limit is not None and (not isinstance(limit, int) or limit < 1):
                raise ValueError(f"{name} must be a positive integer, not {limit!r}")
            derived._limits[name] = limit or self._limits[name]
        return derived

    def apply(self, value: object, key: str = "") -> Any:
        """Return `value` as it may leave the process under the tracing key `key`: strict JSON data."""
        return Walker(self).entry(key, value, self._rule_for(key) or self._content, key)

    def _name(self, name: str) -> str:
        """A model's name or the like, less any credential, for what writes it outside a tracing dict."""
        return str(Walker(self).convert(name, None))

    def __repr__(self) -> str:
        return f"MaskingPolicy({self._content!r})"

    @functools.cached_property
    def _keeps_plain(self) -> bool:
        """Whether no rule of its own can change clear text that `is_plain`."""
        return not (self._by_key or self._secrets)

    def _rule_for(self, key: str) -> Treatment | None:
        """The rule that names this key, or else its nearest dotted parent."""
        while key and self._by_key:
            if key in self._by_key:
                return self._by_key[key]
            key = key.rpartition(".")[0]
        return None

    def _names_below(self, key: str) -> list[str]:
        """The names under this key that lead to something which a rule lets out. A name may hold dots."""
        paths = [
            named.removeprefix(f"{key}.").split(".")
            for named, rule in self._by_key.items()
            if rule != "mask" and named.startswith(f"{key}.")
        ]
        return list(dict.fromkeys(".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)))

    def _redactor(self, treatment: Treatment | None) -> "Redactor | None":
        """Without a treatment, the redactor of names and ids: they lose credentials, and keep personal data."""
        if treatment not in self._redactors:
            # Compiling the patterns takes longer than the rest of the import.
            with lazy_import():
                from eventbus._records.masking.redactor import Redactor
                from eventbus._records.masking.shapes import PERSONAL_KINDS

            redactor = None
            if treatment is None and self._content != "keep":
                allowed = (*self._allowed_kinds, *PERSONAL_KINDS)
                redactor = Redactor({}, self._secrets, (), self._allowed_keys, allowed, any_value=False)
            elif treatment == "redact" or (treatment and (self._patterns or self._secrets or self._secret_keys)):
                own = self._patterns, self._secrets, self._secret_keys, self._allowed_keys, self._allowed_kinds
                redactor = Redactor(*own, built_in=treatment == "redact")
            self._redactors[treatment] = redactor
        return self._redactors[treatment]


def check_masking(masking: MaskingPolicy) -> MaskingPolicy:
    if not isinstance(masking, MaskingPolicy):
        raise TypeError(f"masking must be a MaskingPolicy such as REDACTED, not {type(masking).__name__}")
    return masking


def _strings(argument: str, values: Iterable[str]) -> tuple[str, ...]:
    strings = (values,) if isinstance(values, str) else tuple(values)
    if not all(isinstance(value, str) and value for value in strings):
        # The values are not shown: they may be secrets.
        raise ValueError(f"{argument} takes non-empty strings")
    return strings


def _compiled(patterns: _Patterns) -> dict[str, re.Pattern[str]]:
    if not isinstance(patterns, Mapping):
        raise TypeError("patterns maps a kind to its regular expression, as in {'ticket': r'T-\\d+'}")
    compiled = {}
    for kind, pattern in patterns.items():
        try:
            compiled[kind] = re.compile(pattern)
        except re.error as error:
            raise ValueError(f"the pattern for {kind!r} is not a regular expression: {error}") from None
    return compiled


def _known_kinds(kinds: tuple[str, ...]) -> tuple[str, ...]:
    for kind in kinds:
        with lazy_import():
            from eventbus._records.masking.shapes import FINDERS

        if kind not in FINDERS:
            raise ValueError(f"allow_kinds: {kind!r} is not one of {', '.join(sorted(FINDERS))}")
    return kinds


MASKED: Final = MaskingPolicy("mask")
REDACTED: Final = MaskingPolicy("redact")
UNMASKED: Final = MaskingPolicy("keep")


@functools.lru_cache(maxsize=512)
def is_plain(text: str) -> bool:
    """Whether a name or an id can be written as it is: short, ASCII and free of the credentials that we know."""
    if len(text) >= SHORT or not text.isascii():
        return False
    if _NEEDS_NO_SEARCH.fullmatch(text):
        return True
    try:
        return not any(MASKED._redactor(None).secrets(text))  # type: ignore[union-attr]
    except Exception:  # at the recursion limit, or as the interpreter exits
        return False


class Withheld(str):
    """A masked field of a rebuilt event. Equal to `MASK`, and empty to a loop that expected a list."""

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        return iter(())


WITHHELD: Final = Withheld(MASK)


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


class SelfDescribing:
    """A value that knows which of its parts are sensitive."""

    __slots__ = ()

    def _describe(self, walker: "Walker", treatment: Treatment | None) -> object:
        raise NotImplementedError


class Walker:
    """Converts the values of one event, which share one allowance of values and text."""

    def __init__(self, policy: MaskingPolicy, spare: int = 0, tool_names: Sequence[str] = ()) -> None:
        self.policy = policy
        #: The tools that the event holds. A request's name is clear only if it is one of these.
        self.tool_names = tool_names
        self._values_left = policy._limits["max_values"] + spare
        self._text_left = policy._limits["max_text"] + spare
        self._enclosing: set[int] = set()
        self._key = ""

    def entry(self, key: str, value: object, treatment: Treatment | None, name: object = None) -> Any:
        """Convert the value under `key`, below the one being converted, by any rule for it.

        `name` is what the application called it, which may give it away as a secret.
        """
        outer = self._key
        if self.policy._by_key:
            self._key = self._below(key)
            treatment = self.policy._by_key.get(self._key, treatment)
        if name is not None and treatment != "mask" and (redactor := treatment and self.policy._redactor(treatment)):
            value = redactor.under(name, value)
        try:
            return self.convert(value, treatment)
        finally:
            self._key = outer

    def _below(self, name: object) -> str:
        return f"{self._key}.{name}" if self._key else f"{name}"

    def convert(self, value: Any, treatment: Treatment | None) -> Any:
        """Convert content under `treatment`, or a value that is always clear under `None`."""
        if treatment == "mask" and not self.policy._names_below(self._key):
            return MASK
        self._values_left -= 1
        kind = type(value)
        try:
            if treatment == "mask":
                return self._nested(value, treatment, None)
            if value is None or kind is bool:
                return value
            redactor = treatment and self.policy._redactor(treatment)
            if kind is str:
                if treatment is None and not (self.policy._keeps_plain and is_plain(value)):
                    redactor = self.policy._redactor(None)
                return self._text(value, redactor)
            if kind in _CONTAINERS or not isinstance(value, _SCALARS) or isinstance(value, Enum):
                return self._nested(value, treatment, redactor)
            if isinstance(value, str):
                return MASK if kind is Withheld else self.convert(str.__str__(value), treatment)
            if isinstance(value, int):
                return self._integer(int.__int__(value), redactor)
            if isinstance(value, float):
                return float.__float__(value) if math.isfinite(value) else float.__repr__(value)
            return self._bytes(bytes(value), redactor)
        except RecursionError:
            return TRUNCATED + "too deep]"
        except Exception as error:
            return self._text(f"[UNREADABLE: {kind.__name__} raised {type(error).__name__}]", None)

    def _nested(self, value: object, treatment: Treatment | None, redactor: "Redactor | None") -> object:
        identity, enclosing = id(value), self._enclosing
        if identity in enclosing:
            return "[CYCLE]"
        if len(enclosing) >= self.policy._limits["max_depth"]:
            return TRUNCATED + "too deep]"
        enclosing.add(identity)
        try:
            return self._partly_masked(value) if treatment == "mask" else self._structure(value, treatment, redactor)
        finally:
            enclosing.discard(identity)

    def _partly_masked(self, value: Any) -> object:
        """Only what a rule names gets out: not even the other keys of a mapping."""
        if isinstance(value, SelfDescribing):
            return value._describe(self, "mask")
        if (fields := declared_fields(value)) is not None:
            value = {name: getattr(value, name, None) for name, _ in fields}
        if isinstance(value, list | tuple):
            return self._sequence(self._snapshot(value), "mask", None)
        if not isinstance(value, Mapping):
            return MASK
        named = [name for name in self.policy._names_below(self._key) if name in value]
        shown = {name: self.entry(name, value[name], "mask", name) for name in named}
        return shown if len(shown) == len(value) else {**shown, MASK: MASK}

    def _structure(self, value: Any, treatment: Treatment | None, redactor: "Redactor | None") -> object:
        kind = type(value)
        if kind is list or kind is tuple:
            return self._sequence(list(value[: max(self._values_left, 0) + 1]), treatment, redactor)
        if kind is dict:
            return self._mapping(self._snapshot(value), treatment, redactor)
        if isinstance(value, SelfDescribing):
            return value._describe(self, treatment)
        if isinstance(value, Enum):
            return self.convert(value.value, treatment)
        if isinstance(value, UserString):
            return self._text(value.data, redactor)
        if isinstance(value, Iterator):
            return self._text(f"<{kind.__name__}>", None)
        if isinstance(value, Mapping):
            return self._mapping(self._snapshot(value), treatment, redactor)
        if isinstance(value, BaseException):
            text = self.convert(exception_text(value), treatment or self.policy.content)
            return {"type": self._text(kind.__name__, None), "message": text}
        if (fields := declared_fields(value)) is not None:
            # A field that its class keeps out of repr() is usually a secret.
            hides = treatment != "keep"
            items = [(name, getattr(value, name, None) if shown or not hides else MASK) for name, shown in fields]
            return self._mapping(list(items), treatment, redactor)
        if kind.__module__.partition(".")[0] == "numpy" and hasattr(value, "tolist"):
            if value.ndim == 0:
                item = value.tolist()
                return self.convert(str(item) if type(item) is kind else item, treatment)
            return self._sequence(self._snapshot(value.__array__()), treatment, redactor)
        if isinstance(value, Sequence | Set | ValuesView):
            items_in_order = self._snapshot(value)
            if isinstance(value, set | frozenset) and {type(item) for item in items_in_order} in ({str}, {int}):
                items_in_order.sort()
            return self._sequence(items_in_order, treatment, redactor)
        return self._text(as_text(value), redactor)

    def _snapshot(self, container: Any) -> list[Any]:
        """Copy one item more than the allowance: the pairs of a mapping, or the elements of anything else."""

        def take(source: Any) -> list[Any]:
            items = source.items() if type(source) is dict or isinstance(source, Mapping) else source
            return list(islice(items, max(self._values_left, 0) + 1))

        # Without the GIL, a dict that another thread is changing can end early with no error.
        if type(container) is dict and len(container) <= self._values_left:
            return list(container.copy().items())
        try:
            return take(container)
        except RuntimeError:  # another thread is changing it; the built-in containers copy in one step
            return take(container.copy() if hasattr(container, "copy") else container)

    def _sequence(self, items: list[Any], treatment: Treatment | None, redactor: "Redactor | None") -> list[Any]:
        converted = []
        for item in redactor.sequence_values(items) if redactor else items:
            if self._values_left <= 0:
                converted.append(TRUNCATED + "too many values]")
                break
            converted.append(self.convert(item, treatment))
        return converted

    def _mapping(self, items: list[Any], treatment: Treatment | None, redactor: "Redactor | None") -> dict[str, Any]:
        converted: dict[str, Any] = {}
        rules = self.policy._by_key
        redacted = redactor.mapping_values(items) if redactor else [value for _, value in items]
        for (key, raw), value in zip(items, redacted, strict=True):
            if self._values_left <= 0:
                converted[TRUNCATED + "too many values]"] = None
                break
            name = self.key(key, treatment)
            while name in converted:  # two keys may redact, or print, alike
                name += f"#{len(converted)}"
            if not rules:
                converted[name] = self.convert(value, treatment)
                continue
            path = key if type(key) is str else name
            is_ruled = self._below(path) in rules  # then that rule's redactor judges it, not this one
            converted[name] = self.entry(path, raw if is_ruled else value, treatment, key)
        return converted

    def key(self, key: object, treatment: Treatment | None) -> str:
        if type(key) is str:
            return self._text(key, treatment and self.policy._redactor(treatment))
        return str(self.convert(key, treatment))

    def _integer(self, value: int, redactor: "Redactor | None") -> int | str:
        if value.bit_length() > _MAX_INTEGER_BITS:
            return f"{TRUNCATED}an integer of {value.bit_length()} bits]"
        return redactor.number(value) if redactor else value

    def _bytes(self, data: bytes, redactor: "Redactor | None") -> str:
        if self._text_left <= 0:
            return f"{TRUNCATED}{len(data)} more bytes]"
        try:
            return self._text(data.decode(), redactor)
        except UnicodeDecodeError as error:
            if redactor:
                self._text_left -= error.start
                return f"[binary, {len(data)} bytes]"
            return self._text("base64:" + binascii.b2a_base64(data, newline=False).decode(), None)

    def _text(self, text: str, redactor: "Redactor | None") -> str:
        if redactor is None and text.isascii() and len(text) <= self._text_left:
            self._text_left -= len(text)
            return text
        limit = max(self._text_left, 0)
        if not text.isascii():
            # The allowance is in bytes. Lone surrogates, which UTF-8 cannot hold, count as three.
            limit = len(text[:limit].encode(errors="surrogatepass")[:limit].decode(errors="replace"))
        kept, covered = redactor.redact(text, limit) if redactor else (text[:limit], min(limit, len(text)))
        size = len(kept)
        if not kept.isascii():
            encoded = kept.encode(errors="backslashreplace")
            kept, size = encoded.decode(), len(encoded)
        self._text_left -= max(size, min(covered, limit))
        return kept if covered >= len(text) else f"{kept}{TRUNCATED}{len(text) - covered} more characters]"


def exception_text(error: BaseException) -> str:
    try:
        prints_arguments = type(error).__str__ in (BaseException.__str__, KeyError.__str__)
        if prints_arguments and not all(type(argument) in _SCALARS for argument in error.args):
            # str() would print every path through a shared structure, however many there are.
            bounded = str(Walker(MASKED).convert(error.args, None))
            if TRUNCATED in bounded:
                return bounded
        return str(error)
    except Exception as failure:
        return f"[UNREADABLE: {type(error).__name__} raised {type(failure).__name__}]"
