"""Strict JSON data as compact ASCII, which survives whatever re-encodes it."""

import json
from collections.abc import Callable
from typing import Any

try:
    from orjson import dumps as _quick_dumps
except ImportError:
    _quick_dumps = None  # type: ignore[assignment]


def _reusable_encoder() -> Callable[[Any], str]:
    """`JSONEncoder.encode` builds this C encoder anew at each call, which is a tenth of the cost of recording."""
    try:
        make = json.encoder.c_make_encoder  # type: ignore[attr-defined]
        encoder = make(None, None, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True)
    except (AttributeError, TypeError):
        return json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
    return lambda value: "".join(encoder(value, 0))


to_json_text = _reusable_encoder()


def to_json(value: object) -> bytes:
    if _quick_dumps is not None:
        try:
            if (encoded := _quick_dumps(value)).isascii():
                return encoded
        except TypeError:  # an integer of more than 64 bits, say
            pass
    return to_json_text(value).encode()
