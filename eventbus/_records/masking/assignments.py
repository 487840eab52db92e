"""Finds the values that secret names are given inside a string: in JSON, headers, code, configs and commands."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from eventbus._records.masking.shapes import FILLER, from_rarest

_Words = tuple[str, ...]

_SECRET_WORDS = frozenset(
    "password passwords passwd pwd passphrase passcode secret secrets credential credentials "
    "authorization cookie cookies apikey cvv cvc".split()
)
# These are harmless elsewhere in a name: token_usage, auth_provider. Each may be glued on: pgpassword.
_SECRET_ENDINGS = ("token", "password", "secret", "apikey", "jwt", "sessionid")
_KEY_OWNERS = frozenset(
    "api access private secret signing encryption master session auth license account subscription "
    "openai anthropic stripe".split()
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
_HARMLESS_QUALIFIERS = frozenset(
    "first last next page eos bos pad unk stop per primary foreign sort cache partition public".split()
)
# Every secret name holds one of these, in lower case, which is how they are found inside long text.
_STEMS = "pass pwd secret credential auth cookie key cv token jwt bearer sessionid number sig".split()

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def _words(name: str) -> _Words:
    return tuple(word.lower() for word in _WORD.findall(name))


def _contains(words: _Words, phrase: _Words) -> bool:
    return phrase[0] in words and any(words[start : start + len(phrase)] == phrase for start in range(len(words)))


class SecretNames:
    def __init__(self, own: Iterable[str], allowed: Iterable[str], *, built_in: bool) -> None:
        self.built_in = built_in
        self._own_names = frozenset(own)
        self._own = [words for name in self._own_names if (words := _words(name))]
        self._allowed = {_words(name) for name in allowed}
        self.stems = sorted({*(phrase[-1] for phrase in self._own), *(_STEMS if built_in else ())})
        self._is_secret = lru_cache(maxsize=4096)(self._judge)

    def is_secret(self, name: str) -> bool:
        return len(name) <= 128 and self._is_secret(name)

    def _judge(self, name: str) -> bool:
        words = _words(name)
        if name in self._own_names or any(_contains(words, phrase) for phrase in self._own):
            return True
        if not words or not self.built_in or words in self._allowed or words[-1] in _DESCRIPTIONS:
            return False
        last, qualifier = words[-1], words[-2] if len(words) > 1 else None
        # As an environment variable, MAPS_KEY or REDIS_PASS is nearly always a secret, and so is FB_PAGE_TOKEN.
        is_variable = name.isupper() and qualifier is not None
        if qualifier not in _HARMLESS_QUALIFIERS or (is_variable and qualifier == "page"):
            endings = ("auth", "bearer", "key", "pass") if is_variable else ("auth", "bearer")
            if last in endings or last.endswith(_SECRET_ENDINGS):
                return True
        return any(_contains(words, phrase) for phrase in _SECRET_PHRASES)


_Span = tuple[int, int]

_NAME_CHARACTERS = re.compile(r"[A-Za-z0-9_.-]*")
# Matched in lower-case ASCII, where "?" is any other character. The comma is that of a ("name", "value") pair.
_SEPARATOR = (
    rb"""[\w.-]{0,40}+(?:\\{0,15}["'])?\]?\*{0,2}[ \t]{0,40}+"""
    rb"""(?:=>|:=|(?:\?\?)?(?::(?!:)|=(?!=))|(?<=["']),(?= ?b?\\*["']))(?:\*\*(?= ))?[ \t]{0,40}+"""
)
_FLAG = re.compile(r"--([A-Za-z][\w-]{2,40}+) (?!-)")
_LABELLED = re.compile(r"""ame\\*["']?: ?\\*["']?([\w.-]{1,80}+)\\*["']?,?\s{0,40}\\*["']?[Vv]alue\\*["']?: ?""")

_NO_SECRET = re.compile(
    r"(?:None|null|true|false|True|False|str|bytes|string)(?![^\s,;)\]}|])(?! = | \| None = )|\[REDACTED:|\*\* MASKED"
    # Code that reads a secret from somewhere else.
    r"|(?:self|os|args|settings|request)\.[a-z_]|[a-z_.]{3,60}+\([\w, .=]{0,80}+\)(?![^\s,;)])"
)
_END_OF_STRING = re.compile(r"""["'](?:\)|, |\n)""")
# What may come before a string literal: a type annotation, a line break, a wrapper's name, a prefix.
_OPENING_QUOTE = re.compile(
    r"""(?:[\w.\[\] |]{1,40} = |\s{1,80})?(?:[\w.]{1,40}\()?[rbfu]{0,2}(\\{0,15}+)("{3}|'{3}|["'])"""
)
# A header inside quotes, as in curl -H '...', ends at the closing one.
_REST_OF_LINE = {quote: re.compile(rf"[^\r\n{quote}]+") for quote in ("", '"', "'")}
_BRACKET = re.compile(r"[][{}]")
_YAML_BLOCK = re.compile(r"[|>][+-]?\n+([ \t]++)[^\n]*+(?:\n++\1[^\n]*+)*+")
_BARE = re.compile(r"""(?:(?:Bearer|Basic|Token|Digest) +)?(?:[^\s&"']++|&(?![\w.-]{1,40}+=))++""", re.IGNORECASE)


class Assignments:
    def __init__(self, names: SecretNames) -> None:
        self._names = names
        self._patterns = [re.compile(from_rarest(stem)[1].encode() + _SEPARATOR) for stem in names.stems]

    def values(self, text: str) -> Iterator[_Span]:
        for pattern in (_FLAG, _LABELLED):
            position = 0
            while labelled := pattern.search(text, position):
                value = self._names.is_secret(labelled[1]) and _value_at(text, labelled.end())
                position = value[1] if value else labelled.end()
                if value:
                    yield value
        if ":" not in text and "=" not in text and "," not in text:
            return
        # One byte a character keeps positions, which str.lower() does not.
        lowered = text.encode("ascii", "replace").lower()
        for assignment in self._patterns:
            position = 0
            while match := assignment.search(lowered, position):
                value = self._value_after(text, *match.span())
                position = value[1] if value else match.end()
                if value:
                    yield value

    def _value_after(self, text: str, stem: int, start: int) -> _Span | None:
        name_start, name_end = _name_start(text, stem), _end_of(_NAME_CHARACTERS.match(text, stem, start))
        name, separator = text[name_start:name_end], text[name_end:start]
        before = text[max(0, name_start - 3) : name_start]
        if before.endswith(" ") and name.lower() in ("key", "number"):  # as in "API key"
            name = text[_name_start(text, name_start - 1) : name_end]
        in_query = self._names.built_in and name in ("key", "sig") and before.endswith(("?", "&", FILLER))
        if not (in_query or self._names.is_secret(name)):
            return None
        if text.endswith("[REDACTED:", 0, name_start) or _ends_a_prompt(text, start):
            return None
        if name.lower().endswith(("cookie", "authorization")) and separator.strip() == ":":
            return _rest_of_header(text, start, before[-1:])
        value = _value_at(text, start)
        if value and "," in separator and not name.startswith("--"):
            is_pair = ("(" in before or "[" in before) and text[value[1] : value[1] + 17].lstrip("\\")[1:2] in ")]"
            return value if is_pair else None  # otherwise they are two neighbours in a longer list
        return None if value and text[value[0] : value[1]] == name and "=" in separator else value


def _end_of(match: re.Match[str] | None) -> int:
    return match.end() if match else 0


def _name_start(text: str, end: int) -> int:
    return end - _end_of(_NAME_CHARACTERS.match(text[max(0, end - 64) : end][::-1]))


def _ends_a_prompt(text: str, start: int) -> bool:
    """Whether the quote here closes a string, as in input("Password: "), rather than opening a value."""
    line = text[max(0, start - 80) : start].rpartition("\n")[2]
    is_closing = _END_OF_STRING.match(text, start) and line.endswith(" ") and line.count(text[start]) % 2
    return bool(is_closing) and text[start] not in line[-4:]


def _rest_of_header(text: str, start: int, opening: str) -> _Span | None:
    if _NO_SECRET.match(text, start):
        return None
    rest = _REST_OF_LINE.get(opening, _REST_OF_LINE[""]).match(text, start)
    return rest and rest.span()


def _value_at(text: str, start: int) -> _Span | None:
    if _NO_SECRET.match(text, start):
        return None
    if opening := _OPENING_QUOTE.match(text, start):
        start, end = opening.end(), _closing_quote(text, opening)
        if text.startswith("[REDACTED:", start):
            return None
    elif text.startswith(("[", "{"), start):
        end = _closing_bracket(text, start)
    else:
        value = _YAML_BLOCK.match(text, start) or _BARE.match(text, start)
        end = start + len(value[0].rstrip(",;)}\\")) if value else start
    return (start, end) if end > start else None


def _closing_quote(text: str, opening: re.Match[str]) -> int:
    """Each level of JSON inside JSON doubles the backslashes, and adds one before each quote."""
    depth, position = len(opening[1]), opening.end()
    while (found := text.find(opening[2], position)) >= 0:
        backslashes = found - position - len(text[position:found].rstrip("\\"))
        if backslashes % (2 * depth + 2) == depth:
            return found - depth
        position = found + 1
    return len(text)


def _closing_bracket(text: str, start: int) -> int:
    depth = 0
    for bracket in _BRACKET.finditer(text, start):
        depth += 1 if bracket[0] in "[{" else -1
        if depth == 0:
            return bracket.end()
    return len(text)
