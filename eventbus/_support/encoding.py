"""Strict JSON data as compact ASCII, which survives whatever re-encodes it."""

import json

to_json_text = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def to_json(value: object) -> bytes:
    return to_json_text(value).encode()
