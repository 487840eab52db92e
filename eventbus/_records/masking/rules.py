"""A policy's rules, as the code that applies them reads them."""

import re
from typing import TYPE_CHECKING, Literal

from eventbus._support.fork import lazy_import

if TYPE_CHECKING:
    from eventbus._records.masking.redactor import Redactor

Treatment = Literal["mask", "redact", "keep"]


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
        self._redactors: dict[Treatment, Redactor | None] = {}

    @property
    def content(self) -> Literal["mask", "redact", "keep"]:
        """What happens to content that no rule names."""
        return self._content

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

    def _redactor(self, treatment: Treatment) -> "Redactor | None":
        if treatment not in self._redactors:
            # Compiling the patterns takes longer than the rest of the import.
            with lazy_import():
                from eventbus._records.masking.redactor import Redactor

            needed = treatment == "redact" or self._patterns or self._secrets or self._secret_keys
            own = self._patterns, self._secrets, self._secret_keys, self._allowed_keys, self._allowed_kinds
            self._redactors[treatment] = Redactor(*own, built_in=treatment == "redact") if needed else None
        return self._redactors[treatment]
