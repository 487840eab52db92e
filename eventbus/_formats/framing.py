"""How a body divides into JSON documents. Each framing takes bytes that are split anywhere, and can write them too."""

import base64
import binascii
import email
import functools
import json
import re
import struct
import zlib
from typing import Any

DONE = "[DONE]"
# A stream may begin with a byte order mark.
_DATA = b"data:", b"\xef\xbb\xbfdata:"
_PLAIN_EVENT = re.compile(rb"(?:event:.*+\n)?data: (\{.*+)\n\n")
_BRACE = ord("{")
_LINE_END = re.compile(rb"\r\n|\r|\n")
_PING = re.compile(rb"(event:)?\s*(ping|keep[-_ ]?alive|heartbeat)\s*", re.IGNORECASE)


def parse_json(document: bytes) -> Any:
    """Pydantic's parser is twice as quick as Python's, but refuses a bad byte, which must not cost a call its usage."""
    import pydantic_core

    try:
        return pydantic_core.from_json(document, cache_strings="keys")
    except ValueError:
        return json.loads(document.decode("utf-8-sig", "replace"))


def form_fields(content: bytes, content_type: str) -> dict[str, Any] | None:
    """The fields of a multipart body, or None for another kind. A file is given as its size."""
    boundary = email.message_from_string(f"Content-Type: {content_type}").get_boundary()
    if not boundary:
        return None
    fields: dict[str, Any] = {}
    # Split here, as `email` would go through a file of audio line by line.
    for part in (b"\r\n" + content).split(b"\r\n--" + boundary.encode())[1:-1]:
        head, _, value = part.partition(b"\r\n\r\n")
        headers = email.message_from_bytes(head.lstrip())
        name, text = str(headers.get_param("name", header="content-disposition")), f"[{len(value)} bytes]"
        if headers.get_filename() is None and name not in ("file", "image", "image[]", "mask"):
            text = value.decode(errors="replace")
        fields[name.removesuffix("[]")] = text.lower() == "true" if name == "stream" else text
    return fields


class Framing:
    """The whole body is one document."""

    content_type = "application/json"

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def feed(self, content: bytes) -> list[bytes]:
        """Return the documents that these bytes complete. Raises `ValueError` if they break the framing."""
        self._pending.append(content)
        return []

    def finish(self) -> list[bytes]:
        """Return the documents that the body's end completes."""
        return [b"".join(self._pending)]

    @staticmethod
    def write(document: Any) -> bytes:
        return json.dumps(document).encode()


class JsonLines(Framing):
    content_type = "application/x-ndjson"

    def feed(self, content: bytes) -> list[bytes]:
        return [line for line in self._lines(content.split(b"\n")) if line.strip()]

    def _lines(self, pieces: list[bytes]) -> list[bytes]:
        """The whole lines, given the pieces between the line ends of the latest bytes."""
        rest = pieces.pop()
        if pieces and self._pending:
            pieces[0] = b"".join((*self._pending, pieces[0]))
            self._pending.clear()
        if rest:
            self._pending.append(rest)
        return pieces

    def finish(self) -> list[bytes]:
        return self.feed(b"\n")

    @staticmethod
    def write(document: Any) -> bytes:
        return json.dumps(document).encode() + b"\n"


class ServerSentEvents(JsonLines):
    content_type = "text/event-stream"

    def __init__(self) -> None:
        super().__init__()
        self._data: list[bytes] = []
        #: The event's latest line that is no data, which is mostly its name.
        self._name = b""
        self._after_carriage_return = False

    def feed(self, content: bytes) -> list[bytes]:
        if not content:
            return []
        is_between_events = not (self._pending or self._data or b"\r" in content)
        if is_between_events and content.endswith(b"\n\n") and not any((parts := _PLAIN_EVENT.split(content))[::2]):
            self._after_carriage_return = False
            return parts[1::2]  # which is how nearly every piece comes
        is_split_line_end = self._after_carriage_return and content.startswith(b"\n")
        self._after_carriage_return = content.endswith(b"\r")
        content, documents = content[1:] if is_split_line_end else content, []
        for line in self._lines(_LINE_END.split(content) if b"\r" in content else content.split(b"\n")):
            if line.startswith(_DATA):
                self._data.append(line.partition(b":")[2])
            elif line:
                self._name = line
            elif self._data:
                data = b"\n".join(self._data).strip()
                if data and (data[0] == _BRACE or not (_PING.fullmatch(self._name) or _PING.fullmatch(data))):
                    documents.append(data)
                self._data, self._name = [], b""
        return documents

    def finish(self) -> list[bytes]:
        """As the standard says, an event that no blank line has ended is left out."""
        return []

    @staticmethod
    def write(document: Any) -> bytes:
        name = f"event: {document['type']}\n" if document is not DONE and "type" in document else ""
        return f"{name}data: {DONE if document is DONE else json.dumps(document)}\n\n".encode()


class AwsEventStream(Framing):
    """Converse's events become `{type: payload}`, and an exception `{"error": type}`. A vendor's chunk is unwrapped."""

    content_type = "application/vnd.amazon.eventstream"
    # A frame begins with its own size, the size of its headers, and the checksum of those two.
    _PRELUDE = struct.Struct(">III")

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, content: bytes) -> list[bytes]:
        buffer, documents = self._buffer, []
        buffer += content
        while len(buffer) >= self._PRELUDE.size:
            size, headers_size, checksum = self._PRELUDE.unpack_from(buffer)
            if checksum != zlib.crc32(buffer[:8]) or size < headers_size + 16:
                raise ValueError("a frame's prelude is damaged")
            if size > len(buffer):
                break
            frame = bytes(buffer[:size])
            del buffer[:size]
            if zlib.crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
                raise ValueError("a frame is damaged")
            kind, is_event = _kind_of_frame(frame[12 : 12 + headers_size])
            payload = frame[12 + headers_size : -4] or b"{}"
            if not is_event:  # its text is left out, as it can quote an ARN
                documents.append(b'{"error":%s}' % kind)
            elif kind == b'"chunk"':
                documents.append(binascii.a2b_base64(parse_json(payload)["bytes"]))
            else:
                documents.append(b"{%s:%s}" % (kind, payload))
        return documents

    def finish(self) -> list[bytes]:
        return []

    @staticmethod
    def write(document: Any) -> bytes:
        [(kind, payload)] = document.items()
        if kind == "chunk":
            payload = {"bytes": base64.b64encode(json.dumps(payload).encode()).decode()}
        sort = "exception" if kind.endswith("Exception") else "event"
        named = {f":{sort}-type": kind, ":content-type": "application/json", ":message-type": sort}
        headers = b"".join(
            b"%c%s\x07%s%s" % (len(name), name.encode(), len(value).to_bytes(2), value.encode())
            for name, value in named.items()
        )
        body = json.dumps(payload).encode()
        sizes = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
        frame = sizes + zlib.crc32(sizes).to_bytes(4) + headers + body
        return frame + zlib.crc32(frame).to_bytes(4)


# The size of a header's value, by the code of its type. Codes 6 and 7 are bytes and text, which state their own.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


@functools.lru_cache(maxsize=64)
def _kind_of_frame(headers: bytes) -> tuple[bytes, bool]:
    """The type of the event or the exception, as JSON, and whether it is an event."""
    named, data = {}, headers
    while data:
        name, code, data = data[1 : 1 + data[0]], data[1 + data[0]], data[2 + data[0] :]
        size, data = (_VALUE_SIZES[code], data) if code in _VALUE_SIZES else (int.from_bytes(data[:2]), data[2:])
        named[name], data = data[:size], data[size:]
    kind = named.get(b":event-type") or named.get(b":exception-type") or named.get(b":error-code") or b"unknown"
    return json.dumps(kind.decode()).encode(), named.get(b":message-type", b"event") == b"event"


def framing_for(content_type: str, streamed_as: type[Framing] | None) -> Framing:
    """`streamed_as` is the format's own framing, if the request asked for a stream."""
    for framing in (ServerSentEvents, AwsEventStream, JsonLines):
        if framing.content_type in content_type:
            return framing()
    return streamed_as() if streamed_as and "json" not in content_type else Framing()
