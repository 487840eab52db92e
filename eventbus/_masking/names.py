"""Judges whether a name, in any case style, is one under which a secret is stored."""

import re
from collections.abc import Iterable
from functools import lru_cache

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
