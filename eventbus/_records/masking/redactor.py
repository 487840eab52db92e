"""Replaces secrets and inline media with placeholders that hold no part of the value."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import pairwise
from typing import Any
from urllib.parse import quote

from eventbus._records.masking.assignments import Assignments, SecretNames
from eventbus._records.masking.shapes import FINDERS, is_card_number, unescaped

DATA_URL = re.compile(r"data:([\w.+-]{1,40}/[\w.+-]{1,80})(?:;[\w=-]{1,40}){0,4}?;base64,([A-Za-z0-9+/=]*+)")
_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]+")
_SAMPLE = 256
_AUDIO_FORMATS = ("wav", "mp3", "flac", "opus", "aac", "pcm16")
# How files of these types begin, in base64.
_OPENINGS = {
    "iVBORw0KGgo": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "WAV or WebP",
    "SUQz": "audio/mpeg",
    "T2dnUw": "audio/ogg",
    "JVBERi0": "application/pdf",
}


def describe_entry(name: str, value: str, siblings: Mapping[str, str]) -> str | None:
    """Describe a mapping's value if it is base64 media, by its own first bytes or by the keys beside it."""
    media_type = None
    if name in ("data", "base64", "b64_json"):
        media_type = siblings.get("media_type") or siblings.get("mime_type") or siblings.get("mimetype")
        if siblings.get("format") in _AUDIO_FORMATS:
            media_type = "audio/" + siblings["format"]
    if not media_type and len(value) >= _SAMPLE:
        media_type = next((kind for opening, kind in _OPENINGS.items() if value.startswith(opening)), None)
    return _describe(media_type, value) if media_type and _BASE64.fullmatch(value, 0, _SAMPLE) else None


def _describe(media_type: str, encoded: str) -> str:
    return f"[{media_type[:120]}, {len(encoded) * 3 // 4 - encoded[-2:].count('=')} bytes]"


_SECRET = "[REDACTED:secret]"
_PLACEHOLDER = re.compile(r"\[REDACTED:\w+\]")
# How far past a cut we look, so that a secret which straddles the cut is still recognised.
_LOOKAHEAD = 65_536
_LONGEST_REMEMBERED = 65_536
# What looks like an escape may be their own text: CORP\nick in a URL, or a number after a per cent sign.
_MAY_HOLD_FALSE_ESCAPES = ("url_credentials", "card_number", "iban")
# No built-in rule matches a word or two, and most keys and many values are just that.
_PLAIN_WORDS = re.compile(r"[A-Za-z_ ]{0,17}")
# A name alone is weak evidence: prose has "secret: be kind", and code has "token = next(words)".
_LOOKS_RANDOM = re.compile(r"(?=[^0-9]*+[0-9])(?=[^A-Za-z]*+[A-Za-z])[^\s(\[{<]{8,}+")


class Redactor:
    def __init__(
        self,
        patterns: dict[str, re.Pattern[str]],
        secrets: tuple[str, ...],
        secret_keys: tuple[str, ...],
        allowed_keys: tuple[str, ...],
        allowed_kinds: tuple[str, ...],
        *,
        built_in: bool = True,
        any_value: bool = True,
    ) -> None:
        """Without `any_value`, what follows a secret's name in a text counts only if it looks random."""
        self._built_in = built_in
        self._any_value = any_value
        self._names = SecretNames(secret_keys, allowed_keys, built_in=built_in)
        self._assignments = Assignments(self._names)
        self._finders = {kind: find for kind, find in FINDERS.items() if built_in and kind not in allowed_kinds}
        # A reply or a tool's result comes again at once, in the next request.
        self._redact_recent = functools.lru_cache(maxsize=128)(self._redact)
        self._own = list(patterns.items())
        for secret in secrets:
            spellings = {secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="", errors="replace")}
            self._own += [("secret", re.compile(re.escape(spelling))) for spelling in spellings]

    def redact(self, text: str, limit: int) -> tuple[str, int]:
        """Redact about the first `limit` characters. Returns the result and how many it stands for."""
        if len(text) <= min(limit, _LONGEST_REMEMBERED):
            return self._redact_recent(text, len(text))
        return self._redact(text, limit)

    def _redact(self, text: str, limit: int) -> tuple[str, int]:
        pieces, position = [], 0
        findings = self._findings(text, limit) if limit else ()
        for start, end, placeholder in sorted(findings, key=lambda found: (found[0], -found[1])):
            if start >= max(limit, position):
                break
            if start >= position:
                pieces += [text[position:start], placeholder]
            position = max(position, end)
        pieces.append(text[position:limit])
        return "".join(pieces), max(position, min(limit, len(text)))

    def _findings(self, whole: str, limit: int) -> Iterator[tuple[int, int, str]]:
        text = whole[: limit + _LOOKAHEAD]
        for match in DATA_URL.finditer(text) if self._built_in else ():
            url = DATA_URL.match(whole, match.start()) or match  # it may go on past the cut
            yield *url.span(), _describe(url[1], url[2])
        for start, end, kind in self.secrets(text):
            yield start, end, f"[REDACTED:{kind}]" if kind else _SECRET

    def secrets(self, text: str) -> Iterator[tuple[int, int, str | None]]:
        """Where each secret is, and its kind. One that only its name gives away has none."""
        for kind, pattern in self._own:
            yield from ((*match.span(), kind) for match in pattern.finditer(text) if match[0])
        if _PLAIN_WORDS.fullmatch(text):
            return
        raw, text = text, unescaped(text)
        for kind, find in self._finders.items():
            for version in (text, raw) if kind in _MAY_HOLD_FALSE_ESCAPES and text != raw else (text,):
                for start, end in find(version):
                    yield start, end, kind
        for start, end in self._assignments.values(text):
            if self.may_be_secret(text[start:end]):
                yield start, end, None

    def may_be_secret(self, value: str) -> bool:
        return self._any_value or _LOOKS_RANDOM.fullmatch(value) is not None

    def number(self, value: int) -> int | str:
        # Only the common lengths: longer integers are far more often ids and timestamps.
        if "card_number" in self._finders and 10**14 <= value < 10**16 and is_card_number(str(value)):
            return "[REDACTED:card_number]"
        return next((f"[REDACTED:{kind}]" for kind, pattern in self._own if pattern.search(str(value))), value)

    def under(self, key: object, value: object) -> object:
        """The value, or a placeholder if its key is a secret's name. An absent value or a flag says nothing."""
        says_nothing = value is None or type(value) is bool or (type(value) is str and _PLACEHOLDER.fullmatch(value))
        return value if says_nothing or not self._names.is_secret(_as_name(key)) else _SECRET

    def mapping_values(self, items: list[tuple[Any, Any]]) -> list[object]:
        """A mapping's values, with a placeholder for each that its key or a sibling marks as a secret or media."""
        texts = {_as_name(key).lower(): value for key, value in items if type(value) is str}
        label = texts.get("name") or texts.get("key")
        replaced = []
        for key, value in items:
            name = _as_name(key).lower()
            value = self.under(label if label and name == "value" else key, value)
            if self._built_in and type(value) is str:
                value = describe_entry(name, value, texts) or value
            replaced.append(value)
        return replaced

    def sequence_values(self, items: list[object]) -> list[object]:
        """The same for a header pair, and for what follows a flag in a command's arguments."""
        replaced = items[:1]
        for previous, item in pairwise(items):
            name = _as_name(previous)
            is_name = " " not in name and "=" not in name and (len(items) == 2 or name.startswith("--"))
            replaced.append(self.under(name, item) if is_name else item)
        return replaced


def _as_name(key: Any) -> str:
    # By type(), because isinstance() raises for a dead proxy and wakes a lazy one.
    if issubclass(type(key), Enum):
        key = key.value
    if type(key) is bytes:
        return key[:256].decode("latin-1")
    return key[:256] if issubclass(type(key), str) else ""
