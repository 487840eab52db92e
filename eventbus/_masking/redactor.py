"""Replaces what the finders find with placeholders that hold no part of the value."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import quote

from eventbus._masking.names import SecretNames
from eventbus._masking.shapes import FINDERS, is_card_number

if TYPE_CHECKING:
    from eventbus._masking.policy import MaskingPolicy

SECRET = "[REDACTED:secret]"
_DATA_URL = re.compile(r"data:([\w.+-]{1,40}/[\w.+-]{1,80})(?:;[\w=-]{1,40}){0,4}?;base64,([A-Za-z0-9+/=]*+)")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]+")
_PLACEHOLDER = re.compile(r"\[REDACTED:\w+\]")
# How far past a cut we look, so that a secret which straddles the cut is still recognised.
_LOOKAHEAD = 65_536
# No built-in rule matches a word or two, and most keys and many values are just that.
_PLAIN_WORDS = re.compile(r"[A-Za-z_ ]{0,17}")


class Redactor:
    def __init__(self, policy: "MaskingPolicy", *, built_in: bool) -> None:
        self.built_in = built_in
        self.names = SecretNames(policy._secret_keys, policy._allowed_keys, built_in=built_in)
        self._finders = {kind: find for kind, find in FINDERS.items() if built_in and kind not in policy._allowed_kinds}
        self._own = list(policy._patterns.items())
        for secret in policy._secrets:
            spellings = {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="replace")}
            self._own += [("secret", re.compile(re.escape(spelling))) for spelling in spellings]

    def redact(self, text: str, limit: int) -> tuple[str, int]:
        """Redact about the first `limit` characters. Returns the result and how many it stands for."""
        pieces, position = [], 0
        for start, end, placeholder in sorted(self._findings(text, limit), key=lambda found: (found[0], -found[1])):
            if start >= max(limit, position):
                break
            if start >= position:
                pieces += [text[position:start], placeholder]
            position = max(position, end)
        pieces.append(text[position:limit])
        return "".join(pieces), max(position, min(limit, len(text)))

    def _findings(self, whole: str, limit: int) -> Iterator[tuple[int, int, str]]:
        text = whole[: limit + _LOOKAHEAD]
        for kind, pattern in self._own:
            for match in pattern.finditer(text):
                if match[0]:
                    yield *match.span(), f"[REDACTED:{kind}]"
        if _PLAIN_WORDS.fullmatch(text):
            return
        if self.built_in:
            for match in _DATA_URL.finditer(text):
                media = _DATA_URL.match(whole, match.start()) or match
                yield *media.span(), _describe_media(media[1], media[2])
        for kind, find in self._finders.items():
            for start, end in find(text):
                yield start, end, f"[REDACTED:{kind}]"
        for start, end in self.names.assigned_values(text):
            yield start, end, SECRET

    def number(self, value: int) -> int | str:
        # Only the common lengths: longer integers are far more often ids and timestamps.
        if "card_number" in self._finders and 10**14 <= value < 10**16 and is_card_number(str(value)):
            return "[REDACTED:card_number]"
        return value

    def entries(self, items: list[tuple[object, object]]) -> list[tuple[object, object]]:
        """Replace the values of a mapping that their key, or a sibling, marks as a secret or as media."""
        texts = {name: value for key, value in items if (name := _text(key)) and isinstance(value, str)}
        media_type = texts.get("media_type") or texts.get("mime_type") or texts.get("mimeType")
        if not media_type and "format" in texts:
            media_type = "audio/" + texts["format"]
        media_keys = ("data", "base64", "b64_json") if media_type else ("b64_json",)
        label = texts.get("name") or texts.get("key") or ""
        replaced = []
        for key, value in items:
            name = _text(key)
            if self.names.is_secret(label if name == "value" else name):
                value = self.hide(value)
            elif self.built_in and name in media_keys and isinstance(value, str) and _BASE64.fullmatch(value):
                value = _describe_media(media_type or "image", value)
            replaced.append((key, value))
        return replaced

    def elements(self, items: list[object]) -> list[object]:
        """Treat a sequence of two as a header pair."""
        if len(items) == 2 and self.names.is_secret(_text(items[0])) and " " not in _text(items[0]):
            return [items[0], self.hide(items[1])]
        return items

    @staticmethod
    def hide(value: object) -> object:
        """The placeholder for a value that its name gives away. Absent values and flags say nothing."""
        says_nothing = (
            value is None or isinstance(value, bool) or (isinstance(value, str) and _PLACEHOLDER.fullmatch(value))
        )
        return value if says_nothing else SECRET


def _text(key: object) -> str:
    if isinstance(key, bytes):
        return key[:256].decode("latin-1")
    return key if isinstance(key, str) else ""


def _describe_media(media_type: str, encoded: str) -> str:
    return f"[{media_type[:120]}, {len(encoded) * 3 // 4 - encoded[-2:].count('=')} bytes]"
