"""Finds secrets and personal data by their shape.

Speed and linear time come from three habits. A pattern starts with a literal, best a rare one, which the
regex engine scans for quickly; its boundary is checked by looking back afterwards. Repeats are
possessive or bounded. Classes are ASCII, so that a key glued to Chinese text still has a boundary.
"""

import re
import string
from collections.abc import Callable, Iterator

Finder = Callable[[str], Iterator[tuple[int, int]]]

_LATIN = "A-Za-z0-9\u00c0-\u024f"


# From the rarest in text to the commonest.
_BY_RARITY = "zqjx_kv-bywgpfmucdlhrsnioate"


def from_rarest(word: str) -> tuple[int, str]:
    """A pattern for a word that begins at its rarest character, and how many characters come before that one."""
    skipped = min(range(len(word)), key=lambda at: _BY_RARITY.find(word[at]))
    return skipped, f"{re.escape(word[skipped:])}(?<={re.escape(word)})"


def _prefixed(rest: str, *prefixes: str) -> Finder:
    """Find each prefix at the start of a word, with `rest` after it."""
    compiled = [
        (skipped, re.compile(f"{start}(?<![A-Za-z0-9]{prefix}){rest}", re.ASCII))
        for prefix in prefixes
        for skipped, start in [from_rarest(prefix)]
    ]
    return lambda text: (
        (found.start() - skipped, found.end()) for skipped, each in compiled for found in each.finditer(text)
    )


def _matching(*patterns: str) -> Finder:
    """Find each pattern's first group, or its whole match if it has none."""
    compiled = [re.compile(pattern, re.ASCII) for pattern in patterns]

    return lambda text: (match.span(each.groups and 1) for each in compiled for match in each.finditer(text))


_DOMAIN = re.compile(rf"@(?:[{_LATIN}-]{{1,63}}+\.){{1,8}}[A-Za-z]{{2,24}}+")
_REVERSED_MAILBOX = re.compile(rf"[{_LATIN}._%+'-]*[{_LATIN}_]|\w+")
_USER_AND_PASSWORD = re.compile(r"[^\s:/?#\"\[]*+:[^\s/\"]+")
_FILE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")


def _emails(text: str) -> Iterator[tuple[int, int]]:
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        mailbox = _REVERSED_MAILBOX.match(text[max(0, at - 64) : at][::-1])
        # In a URL with a password, what follows the @ is a host, which is worth keeping.
        _, is_url, authority = text[max(0, at - 128) : at].rpartition("://")
        is_host = is_url and _USER_AND_PASSWORD.fullmatch(authority)
        if mailbox and not (is_host or domain[0].endswith(_FILE_ENDINGS)):
            yield at - mailbox.end(), domain.end()


_TO_OUTLINE = bytes.maketrans(string.digits.encode() + string.ascii_uppercase.encode(), b"0" * 10 + b"A" * 26)
_CARD_OUTLINE = re.compile(rb"0(?:[ -]?0){12,}+")


def _outline(text: str) -> bytes:
    """Every digit as 0 and every capital as A, so that a search for them is a search for a literal."""
    return text.encode("ascii", "replace").translate(_TO_OUTLINE)


# Not inside a word, a UUID or a decimal fraction.
_DIGIT_RUN = re.compile(r"[0-9](?<![A-Za-z0-9][0-9])(?<![0-9A-Fa-f][.-][0-9])(?:[ -]?[0-9]){12,}+")
_CARD = re.compile(
    r"(?<![0-9])(?=([2-6][0-9]{12,18}|[2-6][0-9]{3}(?:[ -][0-9]{4}){3}|3[0-9]{3}[ -][0-9]{6}[ -][0-9]{4,5})(?![0-9]))"
)
_UUID_REST = re.compile(r"[A-Za-z]|-[0-9]*[A-Fa-f][0-9A-Fa-f]*(?![A-Za-z])|\.[0-9]")
_UUID = re.compile(r"[0-9]{8}(?:-[0-9]{4}){3}-[0-9]{12}")
_DATE = re.compile(rb"20[0-9]{2}(?:0[1-9]|1[0-2])[0-3][0-9]")
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")


def is_card_number(number: str) -> bool:
    digits = number.encode().translate(None, b" -")
    if not (13 <= len(digits) <= 19 and digits[0] in b"23456") or _DATE.match(digits):
        return False
    luhn_sum = sum(digits[-1::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - ord("0") * len(digits)
    return luhn_sum % 10 == 0


def _cards(text: str) -> Iterator[tuple[int, int]]:
    outlines = _CARD_OUTLINE.finditer(_outline(text))
    for run in (run for outline in outlines for run in _DIGIT_RUN.finditer(text, *outline.span())):
        start, end = run.span()
        if _UUID_REST.match(text, end) or _UUID.fullmatch(run[0]):
            continue
        if is_card_number(run[0]) and not re.match(r"[0-9]{4}-[0-9]{2}-|[0-9]{1,3}[ -]", run[0]):
            yield start, end
            continue
        # The run may hold more than the number: an expiry date, or a second card.
        for candidate in _CARD.finditer(text, start, end):
            if is_card_number(candidate[1]):
                yield candidate.span(1)


_IBAN = re.compile(
    r"[A-Z](?<![A-Za-z0-9][A-Z])[A-Z][0-9]{2}"
    r"(?:[A-Z0-9]{11,30}+|(?: [A-Z0-9]{4}){2,7}(?: [A-Z0-9]{1,3})?)(?![A-Za-z0-9])"
)
_LETTER_VALUES = {ord("A") + offset: str(10 + offset) for offset in range(26)}


def _ibans(text: str) -> Iterator[tuple[int, int]]:
    outline, position = _outline(text), 0
    while (start := outline.find(b"AA00", position)) >= 0:
        match = _IBAN.match(text, start)
        position = match.end() if match else start + 1
        candidate = match[0] if match else ""
        # A capitalised word after the number looks like one more group.
        while len(compact := candidate.replace(" ", "")) >= 15:
            if int((compact[4:] + compact[:4]).translate(_LETTER_VALUES)) % 97 == 1:
                position = start + len(candidate)
                yield start, position
                break
            candidate = candidate.rpartition(" ")[0]


# From the first dash on. No number is issued with a group of zeros, or with 666 or 9xx for its first.
_SSN = re.compile(
    r"-(?<=[0-8][0-9]{2}-)(?<!000-)(?<!666-)(?<![A-Za-z0-9]....)(?<![0-9]-....)"
    r"(?!00)[0-9]{2}-(?!0000)[0-9]{4}(?![A-Za-z0-9]|-[0-9])"
)


#: These identify a person. Every other kind is a credential.
PERSONAL_KINDS = frozenset({"email", "phone", "card_number", "iban", "us_ssn"})
FINDERS: dict[str, Finder] = {
    "private_key": _matching(
        r"-----BEGIN [A-Z0-9 ]{0,40}PRIVATE KEY(?: BLOCK)?-----(?:[^-]++|-(?!----))*+(?:-----END [A-Z0-9 ]{0,60}-----)?"
    ),
    "anthropic_key": _prefixed(r"[\w-]{20,}+", "sk-ant-"),
    "openai_key": _prefixed(r"(?:(?:proj|svcacct|admin)-[\w-]{20,}+|[A-Za-z0-9]{32,}+)", "sk-"),
    "aws_key": _matching(
        r"A(?:KIA|SIA|BIA|CCA)(?<![A-Z0-9]....)[A-Z0-9]{16,}+",
        r"ABSK[A-Za-z0-9+/]{100,}+={0,2}",
        r"bedrock-api-key-[\w+/=-]{16,}+",
    ),
    "github_token": _matching(r"gh[pousr]_[A-Za-z0-9]{36,}+", r"github_pat_\w{36,}+"),
    "google_key": _matching(r"AIza[\w-]{35,}+"),
    "slack_token": _matching(
        r"x(?:ox[bparsoe]|app)-[A-Za-z0-9-]{10,}+", r"hooks\.slack\.com/+(?:services|workflows|triggers)/([\w/+]{20,}+)"
    ),
    "stripe_key": _prefixed(r"(?:live|test|prod)_[A-Za-z0-9]{10,}+", "sk_", "rk_"),
    "huggingface_token": _matching(r"hf_(?<![A-Za-z0-9]hf_)[A-Za-z0-9]{34,}+", r"api_org_[A-Za-z0-9]{34,}+"),
    "jwt": _matching(r"ey(?<![\w-]ey)[\w-]{8,}+\.ey[\w-]{4,}+\.[\w-]*+"),
    "bearer_token": _matching(r"Bearer (?=[A-Za-z._~+/-]{0,64}+[0-9]|[\w.~+/-]{24})([\w.~+/-]{12,}+=*+)"),
    "url_credentials": _matching(r"://(?://)?([^\s:/?#\"\[]{0,256}+:[^\s/\"]{1,1024})@"),
    "email": _emails,
    "phone": _matching(
        r"\+(?<![\w+]\+)(?![0-9]{1,3}\.[0-9]++(?!\.[0-9])|[0-9]{4}-[0-9]{2}-[0-9]{2}\b)"
        r"[1-9](?:[ .()-]{0,2}[0-9]){7,14}(?![0-9])"
    ),
    "card_number": _cards,
    "iban": _ibans,
    "us_ssn": lambda text: ((match.start() - 3, match.end()) for match in _SSN.finditer(text)),
}


# Stands for a character that is neither a letter nor a space.
FILLER = "\u00a4"
# A letter that an e-mail address may hold, and that no ASCII pattern takes for part of a word.
_LETTER = "\u00e9"

_ESCAPES = (
    ("\\", re.compile(r"\\(?:\\*+(?:[nrt/]|u[0-9A-Fa-f]{4}|x[0-9A-Fa-f]{2})(?:(?<=1[bB])\[[0-9;]{0,20}m)?|\\*+)")),
    ("%", re.compile(r"%[0-9A-Fa-f]{2}")),
    ("\x1b", re.compile(r"\x1b\[[0-9;]{0,20}m")),
)
_MEANINGS = {"n": "\n", "r": "\n", "/": "/"}


def unescaped(text: str) -> str:
    """The text with each escape overwritten by what it means to a finder. Every position stays the same."""
    for sign, pattern in _ESCAPES:
        if sign in text:
            text = pattern.sub(_stand_in, text)
    return text


def _stand_in(match: re.Match[str]) -> str:
    escape = match[0]
    code = escape.lstrip("\\")
    if not code:  # backslashes before a quote, which say how deeply it is nested
        return escape
    if code == "%40":
        return _LETTER * 2 + "@"
    if code.upper() in ("%3D", "%3A"):
        return FILLER * 2 + chr(int(code[1:], 16))
    if code.endswith("m"):
        return " " * len(escape)
    is_latin_letter = code[0] == "u" and "00c0" <= code[1:].lower() <= "024f"
    return (_LETTER if is_latin_letter else _MEANINGS.get(code, FILLER)) * len(escape)
