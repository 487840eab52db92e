"""Says whether a value holds a secret, by the rules that redaction follows."""

import re
from collections.abc import Iterator
from typing import Any

from eventbus._records.masking import redactor
from eventbus._records.masking.policy import MASK, UNMASKED, MaskingPolicy, Withheld
from eventbus._records.masking.redactor import Redactor
from eventbus._records.masking.shapes import FINDERS, PERSONAL_KINDS

_MAX_REMEMBERED = 100_000
# A provider's encrypted reasoning is random enough to look like a key now and then.
_ENCRYPTED = ("signature", "thought_signature", "thoughtSignature", "encrypted_content")
_PLACEHOLDER = re.compile(r"\[REDACTED:(\w+)\]")
_NO_TEXT = frozenset({int, float, bool, type(None)})


class Search:
    """For credentials, a policy's own patterns and secrets, and `kinds`. It remembers clean text by its hash.

    With `is_masked`, values have been through a policy, so a placeholder counts as what it stands for.
    """

    def __init__(self, policy: MaskingPolicy, kinds: list[str], *, is_masked: bool = False) -> None:
        known = {*FINDERS, *policy._patterns, "secret"}
        for kind in kinds:
            if kind not in known:
                raise ValueError(f"kinds: {kind!r} is not one of {', '.join(sorted(known))}")
        self._kinds = known - PERSONAL_KINDS - set(policy._allowed_kinds) | set(kinds)
        self._is_masked = is_masked
        own = policy._patterns, policy._secrets, policy._secret_keys, policy._allowed_keys
        self._redactor = Redactor(*own, tuple(FINDERS.keys() - self._kinds), any_value="secret" in kinds)
        self.clean: set[int] = set()

    def kind_in(self, value: object) -> str | None:
        """The kind of the first secret found, or "masked" if a part of the value cannot be seen."""
        pending: list[Any] = [value]
        seen: dict[int, object] = {}  # it keeps each object, so that no id is used again
        while pending:
            item = pending.pop()
            kind = type(item)
            if kind is str:
                if hash(item) not in self.clean and (found := self._kind_in_text(item)):
                    return found
            elif kind is Withheld:
                return "masked"
            elif kind not in _NO_TEXT and id(item) not in seen:
                seen[id(item)] = item
                if kind is list or kind is tuple:
                    pending += item
                elif kind is not dict:
                    pending.append(item.decode(errors="replace") if kind is bytes else UNMASKED.apply(item))
                else:
                    for key, entry in self._entries(item):
                        is_named = type(entry) is str and self._redactor.under(key, entry) is not entry
                        if is_named and self._redactor.may_be_secret(entry):
                            return "secret"
                        pending += key, entry
        return None

    def _entries(self, mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """All but media and the like, which are random bytes."""
        for key, entry in list(mapping.items()):
            is_long_text = type(key) is type(entry) is str and len(entry) >= 256
            if not (is_long_text and (key in _ENCRYPTED or redactor.describe_entry(key, entry, mapping))):
                yield key, entry

    def _kind_in_text(self, whole: str) -> str | None:
        if self._is_masked:
            if found := next((kind for kind in _PLACEHOLDER.findall(whole) if kind in self._kinds), None):
                return str(found)
            if whole == MASK or "[TRUNCATED: " in whole:
                return "masked"
        for _, _, kind in self._redactor.secrets(redactor.DATA_URL.sub(" ", whole)):
            return kind or "secret"
        if len(self.clean) >= _MAX_REMEMBERED:
            self.clean.clear()
        self.clean.add(hash(whole))
        return None
