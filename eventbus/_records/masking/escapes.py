"""Lets the finders see through escapes, as in JSON inside a string, a URL or coloured terminal output."""

import re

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
