"""The values of a page, each written once however often it recurs. `viewer/recording.js` reads them back."""

import json
from typing import Any

_LIST, _LONG_INTEGER, _KEYS = -1, -2, -3


class Pool:
    """A value is known by its place in `entries`.

    A list is `[-1, *places]`, and a dict is `[place of its keys, *places]`. So a history that grows by one
    message a call costs a few bytes for each repeat. Text stays readable, so that a page can be searched for a secret
    before it is shared.
    """

    def __init__(self) -> None:
        self.entries: list[str] = []
        #: In bytes, as the entries are ASCII.
        self.size = 0
        self._places: dict[object, int] = {}

    def add(self, value: Any) -> int:
        """Takes JSON data, and returns its place."""
        if isinstance(value, str):
            return self._place(value)
        if isinstance(value, dict):
            return self._place((self._place((_KEYS, *value)), *map(self.add, value.values())))
        if isinstance(value, list):
            return self._place((_LIST, *map(self.add, value)))
        if isinstance(value, int) and abs(value) >= 2**53:  # JavaScript would round a long id
            return self._place((_LONG_INTEGER, str(value)))
        return self._place(value, (type(value), value))  # 1, 1.0 and True are equal

    def _place(self, entry: object, key: object = None) -> int:
        key = key or entry
        if (place := self._places.get(key)) is None:
            place = self._places[key] = len(self.entries)
            self.entries.append(text := to_json(entry))
            self.size += len(text) + 1
        return place

    def truncate(self, count: int) -> None:
        """Forget all but the first `count` entries."""
        while len(self.entries) > count:
            self.size -= len(self.entries.pop()) + 1
            self._places.popitem()


_encode = json.JSONEncoder(separators=(",", ":")).encode


def to_json(value: object) -> str:
    # Without "<", no text can end the script element or open a comment in it.
    return _encode(value).replace("<", "\\u003c")
