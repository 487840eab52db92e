"""Parses a request's body. An agent's body mostly repeats the one before, so each message is parsed and built once."""

import json
import re
from typing import Any, NamedTuple

from eventbus import Message
from eventbus._formats.reply import Json, Reply
from eventbus._formats.values import json_object, read_or
from eventbus._spans.conversation import PASSED_SEARCHES, Conversations

_HISTORY = re.compile(r'"(messages|input|contents)"\s*:\s*\[(?=\s*\{)')
_NEXT_ITEM, _END = re.compile(r"\s*,\s*"), re.compile(r"\s*\]")
_FIRST_ITEM = re.compile(r"\s*")
# A smaller body is parsed sooner than it is looked up. Past the second size, a block forgets its items.
_SMALL_BODY, _KEPT_CHARACTERS = 2000, 16 * 2**20
# It takes the history's place while the rest of the body is parsed, which shows that the right list was found.
_STAND_IN = -7.25e-301
_decode = json.JSONDecoder().raw_decode


class _Item:
    """One element of a history. `text` includes the comma before it."""

    def __init__(self, text: str, value: object) -> None:
        self.text, self.value = text, value
        #: The item that followed this one last time, which is the first guess next time.
        self.then: _Item | None = None
        self.read_as: type[Reply] | None = None
        self.messages: list[Message] = []


class _KnownItems(dict[str, _Item]):
    size = 0


class History(NamedTuple):
    """A request's list of messages, and the key that it is under."""

    key: str
    items: list[_Item]

    def messages(self, form: Reply) -> list[Message]:
        messages, kind = list[Message](), type(form)
        for item in self.items:
            if item.read_as is not kind:
                built: list[Message] = read_or([], "a request's message", form.read_messages, {self.key: [item.value]})
                for message in built:
                    message.__dict__[PASSED_SEARCHES] = set()
                item.messages, item.read_as = built, kind
            messages += item.messages
        return messages


def parse_request(body: bytes | bytearray | str, table: Conversations | None) -> tuple[Json | None, History | None]:
    """The body, unless it is no JSON object, and its history, if that is worth remembering."""
    if table and len(body) >= _SMALL_BODY:
        if table.parsed is None or table.parsed.size > _KEPT_CHARACTERS:
            table.parsed = _KnownItems()
        try:
            return _parse_by_items(body if isinstance(body, str) else body.decode(), table.parsed)
        except (ValueError, RecursionError):  # it has no history, or is no JSON, which the plain parser will tell
            pass
    return json_object(body), None


def _parse_by_items(text: str, known: _KnownItems) -> tuple[Json, History]:
    if (found := _HISTORY.search(text)) is None:
        raise ValueError("no history")
    items, at, last = list[_Item](), found.end(), _Item("", None)
    while True:
        item = last.then
        if item is None or not text.startswith(item.text, at):
            if end := _END.match(text, at):
                break
            item = last.then = _item_at(text, at, known, _NEXT_ITEM if items else _FIRST_ITEM)
        items.append(item)
        at, last = at + len(item.text), item
    body: Any = json.loads(f"{text[: found.end() - 1]}{_STAND_IN}{text[end.end() :]}")
    if type(body) is not dict or body.get(key := found[1]) != _STAND_IN:
        raise ValueError("the list is inside another field")
    body[key] = [item.value for item in items]
    return body, History(key, items)


def _item_at(text: str, at: int, known: _KnownItems, separator: re.Pattern[str]) -> _Item:
    if (before := separator.match(text, at)) is None or not text.startswith("{", before.end()):
        raise ValueError("not a list of objects")
    value, end = _decode(text, before.end())
    if (item := known.get(own_text := text[at:end])) is None:
        item = known[own_text] = _Item(own_text, value)
        known.size += len(own_text)
    return item
