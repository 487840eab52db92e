"""Recognises secrets by the name they are stored under, in a mapping or inside a string."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

_Words = tuple[str, ...]

_SECRET_WORDS = frozenset(
    "password passwords passwd pwd passphrase passcode secret secrets credential credentials "
    "authorization cookie cookies apikey cvv cvc".split()
)
# These are harmless elsewhere in a name: token_usage, auth_provider, pass_rate.
_SECRET_LAST_WORDS = ("token", "auth", "jwt", "bearer", "pgpassword", "accesstoken", "authtoken", "sessionid")
_KEY_OWNERS = frozenset(
    "api access private secret signing encryption master session auth license account subscription".split()
)
_SECRET_PHRASES = [
    *((word,) for word in _SECRET_WORDS),
    *((owner, key) for owner in _KEY_OWNERS for key in ("key", "keys")),
    *((owner, "tokens") for owner in ("access", "refresh", "auth", "api")),
    *((owner, "pass") for owner in ("db", "smtp", "user", "admin")),
    ("token", "value"),
    ("card", "number"),
    ("amz", "signature"),
]
# A name that ends in one of these describes a secret and does not hold it.
_DESCRIPTIONS = frozenset("count length type name url path file policy required enabled at expiry".split())
_HARMLESS_TOKENS = frozenset(["first", "last", "next", "page", "eos", "bos", "pad", "unk", "stop", "per"])

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NAME_REVERSED = re.compile(r"[A-Za-z0-9_.-]*")
_SEPARATOR = rb"""[\w.-]{0,40}+(?:\\{0,3}["'])?\]?[ \t]{0,8}(?:=>|:(?!:)|=(?!=)|%3d|(?<=["']),(?= ?b?["']))[ \t]{0,8}"""
_QUOTED = re.compile(r"""b?(?:"((?:[^"\\]|\\.)*+)|'((?:[^'\\]|\\.)*+)|\\"((?:[^\\]|\\(?!"))*+))""", re.DOTALL)
_BARE = re.compile(r"""(?:(?:Bearer|Basic|Token|Digest) +)?[^\s&"']++""", re.IGNORECASE)
_FLAG = re.compile(r"""--([A-Za-z][\w-]{2,40}+) (?!-)("[^"]*+"|'[^']*+'|\S++)""")
_BRACKETED = re.compile(r"\[[^\]]*+\]?|\{[^}]*+\}?")
_LINE = re.compile(r"""[^\r\n"']++""")
_NOTHING = re.compile(r"(?:None|null|true|false|True|False)\b|\[REDACTED:|\*\* MASKED")


def _words(name: str) -> _Words:
    return tuple(word.lower() for word in _WORD.findall(name))


def _contains(words: _Words, phrase: _Words) -> bool:
    return any(words[start : start + len(phrase)] == phrase for start in range(len(words)))


class SecretNames:
    def __init__(self, own: Iterable[str], allowed: Iterable[str], *, built_in: bool) -> None:
        self._own_names = frozenset(own)
        self._own = [words for name in self._own_names if (words := _words(name))]
        self._allowed = {_words(name) for name in allowed}
        self._built_in = built_in
        stems = {phrase[-1] for phrase in self._own}
        if built_in:
            stems |= {"pass", "pwd", "secret", "credential", "auth", "cookie", "key", "cv", "token", "jwt"}
            stems |= {"bearer", "sessionid", "number", "signature"}
        self._assignments = [re.compile(stem.encode() + _SEPARATOR) for stem in sorted(stems)]
        self._is_secret = lru_cache(maxsize=4096)(self._judge)

    def is_secret(self, name: str) -> bool:
        return len(name) <= 128 and self._is_secret(name)

    def _judge(self, name: str) -> bool:
        words = _words(name)
        if name in self._own_names or any(_contains(words, phrase) for phrase in self._own):
            return True
        if not words or not self._built_in or words in self._allowed or words[-1] in _DESCRIPTIONS:
            return False
        if words[-1] in _SECRET_LAST_WORDS and not (len(words) > 1 and words[-2] in _HARMLESS_TOKENS):
            return True
        return any(_contains(words, phrase) for phrase in _SECRET_PHRASES if phrase[0] in words)

    def assigned_values(self, text: str) -> Iterator[tuple[int, int]]:
        """Find the values in `NAME=value`, `Name: value`, `"name": "value"` and `('name', 'value')`."""
        if "--" in text:
            yield from (flag.span(2) for flag in _FLAG.finditer(text) if self.is_secret(flag[1]))
        if ":" not in text and "=" not in text and "," not in text and "%" not in text:
            return
        # One byte a character keeps positions, which str.lower() does not.
        lowered = text.encode("ascii", "replace").lower()
        for assignment in self._assignments:
            position = 0
            while match := assignment.search(lowered, position):
                position = match.end()
                value = self._value_after(text, match.start(), position)
                if value:
                    yield value
                    position = value[1]

    def _value_after(self, text: str, stem: int, start: int) -> tuple[int, int] | None:
        head = _NAME_REVERSED.match(text[max(0, stem - 64) : stem][::-1])
        tail = _NAME_REVERSED.match(text, stem, start)
        assert head and tail  # both may be empty, so they always match
        name_start = stem - head.end()
        name, before = text[name_start : tail.end()], text[max(0, name_start - 3) : name_start]
        if before.endswith("\\") and name[0] in "nrt":
            name = name[1:]
        in_query = self._built_in and name == "key" and before.endswith(("?", "&"))
        if not (in_query or self.is_secret(name)):
            return None
        if quoted := _QUOTED.match(text, start):
            is_pair = ("(" in before or "[" in before) and text[quoted.end() + 1 : quoted.end() + 2] in ")]"
            if "," in text[tail.end() : start] and not is_pair:
                return None  # two neighbours in a longer list
            start, end = quoted.span(quoted.lastindex or 0)
        else:
            is_header = name.lower().endswith(("cookie", "authorization")) and ":" in text[tail.end() : start]
            value = _BRACKETED.match(text, start) or (_LINE if is_header else _BARE).match(text, start)
            end = start + len(value[0].rstrip(",;)")) if value else start
        return (start, end) if end > start and not _NOTHING.match(text, start) else None
