"""Inline images, audio and documents, which become their type and size."""

import re
from collections.abc import Iterator, Mapping

_DATA_URL = re.compile(r"data:([\w.+-]{1,40}/[\w.+-]{1,80})(?:;[\w=-]{1,40}){0,4}?;base64,([A-Za-z0-9+/=]*+)")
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


def data_urls(text: str, whole: str) -> Iterator[tuple[int, int, str]]:
    """The data URLs that begin in `text`, which is the start of `whole`."""
    for match in _DATA_URL.finditer(text):
        url = _DATA_URL.match(whole, match.start()) or match
        yield *url.span(), _describe(url[1], url[2])


def without_data_urls(text: str) -> str:
    return _DATA_URL.sub(" ", text)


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
