"""A file's bytes as lines of text, whatever compressed or re-encoded them, while the file may still grow."""

import codecs
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

CHUNK_BYTES = 1 << 16
MAX_LINE_CHARACTERS = 1 << 27

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh9": "bzip2", b"\xfd7zX": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class UnreadableError(Exception):
    """The rest of the file cannot be read."""


def read_lines(chunks: Iterable[bytes]) -> Iterator[str | None]:
    """Each line, or None for one past the limit. A byte that is not UTF-8 becomes a lone surrogate."""
    head, chunks = _peek(chunks)
    if head.startswith(_GZIP):
        head, chunks = _peek(_gunzip(chunks))
    if archive := _OTHER_ARCHIVES.get(head):
        raise UnreadableError(f"it is compressed with {archive}; unpack it first")
    encoding = _encoding_of(head)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else "replace")
    decode = io.IncrementalNewlineDecoder(decoder, translate=True).decode
    parts: list[str] = []
    size = 0
    for chunk in chain(chunks, [None]):
        first, *rest = decode(chunk or b"", chunk is None).split("\n")
        size += len(first)
        if size <= MAX_LINE_CHARACTERS:
            parts.append(first)
        if rest or chunk is None:
            yield "".join(parts) if size <= MAX_LINE_CHARACTERS else None
            yield from rest[:-1]
            parts = rest[-1:]
            size = sum(map(len, parts))


def _peek(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    rest, head = iter(chunks), b""
    for chunk in rest:
        if len(head := head + chunk) >= 4:
            break
    return head[:4], chain([head], rest)


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    zeros = "".join("x" if byte else "0" for byte in head)
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8")


def _gunzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Unlike `gzip.open`, this gives everything that precedes a cut, and needs no seekable file."""
    member = None
    try:
        for data in chunks:
            while data := data if member else data.lstrip(b"\0"):
                member = member or zlib.decompressobj(wbits=31)
                yield member.decompress(data, CHUNK_BYTES)
                data = member.unconsumed_tail
                if member.eof:
                    data, member = member.unused_data, None
        if member:
            yield member.flush()
            if not member.eof:
                raise UnreadableError("its gzip data is cut short")
    except zlib.error:
        raise UnreadableError("its gzip data is damaged") from None
