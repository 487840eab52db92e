"""A policy's rules, as the code that applies them reads them."""

import functools
import re
from typing import TYPE_CHECKING, Literal

from eventbus._support.fork import lazy_import

if TYPE_CHECKING:
    from eventbus._records.masking.redactor import Redactor

Treatment = Literal["mask", "redact", "keep"]
#: Clear text up to this length skips the limits, which keeps the usual name or id cheap.
SHORT = 1024
# Too short for a credential, or a provider's id. Each id is new, so no cache would spare it the search.
_NEEDS_NO_SEARCH = re.compile(r"[\w. -]{0,14}|[0-9a-f-]+|(?:call|chatcmpl|msg|resp|toolu)[-_][A-Za-z0-9]+")


class Rules:
    def __init__(self, content: Treatment) -> None:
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
    def content(self) -> Literal["mask", "redact", "keep"]:
        """What happens to content that no rule names."""
        return self._content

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


_BUILT_IN = Rules("mask")


@functools.lru_cache(maxsize=512)
def is_plain(text: str) -> bool:
    """Whether a name or an id can be written as it is: short, ASCII and free of the credentials that we know."""
    if len(text) >= SHORT or not text.isascii():
        return False
    if _NEEDS_NO_SEARCH.fullmatch(text):
        return True
    try:
        return not any(_BUILT_IN._redactor(None).secrets(text))  # type: ignore[union-attr]
    except Exception:  # at the recursion limit, or as the interpreter exits
        return False
