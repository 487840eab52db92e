"""Which tracing keys a destination may see, and in what form."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal

from eventbus._records.masking.values import Rules, Walker
from eventbus._support.fork import lazy_import

_Patterns = Mapping[str, str | re.Pattern[str]]


class MaskingPolicy(Rules):
    """How content leaves the process. Start from `MASKED`, `REDACTED` or `UNMASKED`, and `derive`."""

    def __init__(self, content: Literal["mask", "redact", "keep"] = "mask") -> None:
        if content not in ("mask", "redact", "keep"):
            raise ValueError(f"content must be 'mask', 'redact' or 'keep', not {content!r}")
        super().__init__(content)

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
