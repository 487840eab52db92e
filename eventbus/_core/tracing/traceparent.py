"""Reads the W3C `traceparent` header."""

import re
from typing import Any

SAMPLED, RANDOM_TRACE_ID = 1, 2
_TRACEPARENT = r"[ \t]*(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*?)?[ \t]*"


def remote_parent(header: object) -> dict[str, Any]:
    """The fields of a span that continues this trace. None of them if the header is malformed."""
    if isinstance(header, bytes):
        header = header.decode("latin-1")
    match = re.fullmatch(_TRACEPARENT, header) if isinstance(header, str) else None
    # Later versions may add fields, but version 00 has none.
    if match is None or (match[1] == "00" and match[5]):
        return {}
    # The standard has any other flag cleared by whoever does not know it.
    flags = int(match[4], 16)
    ids = {"trace_id": match[2], "parent_span_id": match[3], "has_remote_parent": True}
    return ids | {"sampled": bool(flags & SAMPLED), "_random_flag": flags & RANDOM_TRACE_ID}
