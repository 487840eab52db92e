"""Events as the lines of a recording, and lines as events again.

An agent sends its whole history with each call. So a request's line may be `based_on` an earlier line, its *base*, and
hold `{"same": [start, stop]}` in place of the items that it shares with it. Only such a line has version 2.
"""

import json
import os
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, count, islice
from operator import not_
from typing import Any, NamedTuple

import eventbus as bus
from eventbus._core.rebuild import KnownSpans, rebuild
from eventbus._records.bundled import trusted
from eventbus._records.flatten import Writer
from eventbus._records.masking.policy import TRUNCATED
from eventbus._spend.prices import Cost, keys_for, recorded_cost
from eventbus._support.encoding import to_json

_NEWEST_VERSION = 2
# How every line that we write begins, which finds a record that follows a torn one on the same line.
_OPENING = '{"format_version":'
_VERSION_1, _VERSION_2 = b'{"format_version":1,%b\n', b'{"format_version":2,"based_on":%b,%b\n'
_MAX_OPENINGS = 32
# A byte order mark is mid-file where files were joined, NULs follow a power cut, and DOS tools end files with ^Z.
_PADDING = " \t\r\n\ufeff\0\x1a"
_UP_TO_LAST_BAD_BYTE = re.compile(".*[\udc80-\udcff]")
# Nanoseconds since 1970 fill 63 bits in the year 2262.
_END_OF_TIME = 1 << 63

# Writers keep within these, so that a reader's memory is bounded: how many bytes back a base may be, how many bases may
# lie behind a line, and how many items a list may take from its base.
_REACH, _MAX_DEPTH, _MAX_SHARED = 8 * 2**20, 2000, 20_000
# `new_parts` has an entry for every message when the system prompt has changed. A short one is not worth sharing.
_FEW_PARTS = 16
_MISSING = TRUNCATED + "on an earlier line, which this file lacks]"
# A request's lists, each with what stands for an item whose line is missing.
_LISTS: dict[str, Callable[[], object]] = {
    "messages": lambda: bus.Message(_MISSING),
    "tools": lambda: bus.Tool(_MISSING),
    "new_parts": lambda: ("other", None, 0),
}
# Holds a list's place in a line until its base is known. No content can contain it.
_PLACE = os.urandom(16).hex()

_decode = json.JSONDecoder().raw_decode


class RecordingError(ValueError):
    """A file cannot be read as a recording. The message names the file and the cause."""


def _lists_of(request: bus.LlmGenerationRequestEvent, with_prompt: bool = True) -> dict[str, Any]:
    """Those that are worth sharing, and not masked."""
    parts, prompt = request.new_parts, request.prompt
    lists: dict[str, Any] = {"new_parts": parts} if type(parts) in (tuple, list) and len(parts) > _FEW_PARTS else {}
    if with_prompt and type(prompt) is bus.Prompt:
        for name, items in (("messages", prompt.messages), ("tools", prompt.tools)):
            if items and type(items) is tuple:
                lists[name] = items
    return lists


def with_lists(request: bus.LlmGenerationRequestEvent, lists: dict[str, Any]) -> bus.LlmGenerationRequestEvent:
    in_prompt = {name: tuple(items) for name, items in lists.items()}
    changes: dict[str, Any] = {"new_parts": in_prompt.pop("new_parts")} if "new_parts" in lists else {}
    if in_prompt:
        changes["prompt"] = trusted(bus.Prompt, vars(request.prompt) | in_prompt)
    return trusted(bus.LlmGenerationRequestEvent, vars(request) | changes)


def _holder(info: dict[str, Any], name: str) -> dict[str, Any]:
    """The part of a tracing dict that has the list of this name."""
    holder = info if name == "new_parts" else info.get("prompt")
    return holder if type(holder) is dict else {}


class RequestLine(NamedTuple):
    """A request's line, before its base is chosen."""

    text: bytes
    lists: dict[str, tuple[bytes, ...]]
    event_id: object
    trace_id: object
    span_id: object
    continues: object
    #: The bytes that it does not share with an earlier request.
    size: int


Line = bytes | RequestLine


class Tracer:
    """Applies a policy to events. Each message and tool is masked once, and has the policy's limits to itself."""

    def __init__(self, masking: bus.MaskingPolicy, encode: Callable[[Any], bytes] = to_json) -> None:
        self._masking = masking
        self._encode = encode
        self._shows_prompts = isinstance(masking.apply(bus.Prompt(()), "prompt"), dict)
        #: By the id of a message or a tool, for as long as that lives.
        self._items: dict[int, bytes] = {}
        self._watchers: dict[int, weakref.ref[object]] = {}
        self._parts: dict[str, bytes] = {}
        self._bytes_made = 0

    def split(self, event: bus.Event) -> tuple[dict[str, Any], dict[str, tuple[bytes, ...]]]:
        """The tracing dict with a request's lists left empty, and the JSON of each item of those lists."""
        if type(event) is not bus.LlmGenerationRequestEvent or not (lists := _lists_of(event, self._shows_prompts)):
            return event.to_tracing_info(masking=self._masking), {}
        info = with_lists(event, dict.fromkeys(lists, ())).to_tracing_info(masking=self._masking)
        shown = (name for name in lists if _holder(info, name).get(name) == [])
        return info, {name: self._encode_list(name, lists[name]) for name in shown}

    def line(self, event: bus.Event, cost: Cost | None = None) -> Line:
        """`cost` is that of the paid call which the event ends. One that was read from a recording is written again."""
        made_before = self._bytes_made
        info, lists = self.split(event)
        if cost := cost or recorded_cost(event):
            writer = Writer(self._masking)
            info = info | {key: writer.clear(key, value) for key, value in keys_for(cost).items()}
        if not lists:
            return _VERSION_1 % to_json(info)[1:]
        for name in lists:
            _holder(info, name)[name] = _PLACE + name
        text = to_json(info)[1:]
        size, trace_id = len(text) + self._bytes_made - made_before, info["trace_id"]
        return RequestLine(text, lists, info["event_id"], trace_id, info["span_id"], str(info.get("continues")), size)

    def _encode_list(self, name: str, items: Sequence[object]) -> tuple[bytes, ...]:
        if name == "new_parts":
            return tuple(self._parts.get(key := repr(part)) or self._encode_part(key, part) for part in items)
        texts: list[Any] = list(map(self._items.get, map(id, items)))
        for at in list(compress(count(), map(not_, texts))):  # those not yet known, found at C's speed
            texts[at] = self._encode_item(name, items[at])
        return tuple(texts)

    def _encode_item(self, name: str, item: object) -> bytes:
        # Inside a prompt, so that the policy's rules for keys such as "prompt.messages.content" apply.
        traced = self._masking.apply(trusted(bus.Prompt, {"messages": (), "tools": (), name: (item,)}), "prompt")
        key, items, watchers = id(item), self._items, self._watchers
        watchers[key] = weakref.ref(item, lambda _: (items.pop(key, None), watchers.pop(key, None)))
        text = items[key] = self._encode(traced[name][0])
        self._bytes_made += len(text)
        return text

    def _encode_part(self, key: str, part: object) -> bytes:
        if len(self._parts) > _MAX_SHARED:
            self._parts.clear()
        text = self._parts[key] = self._encode(Writer(self._masking).clear("new_parts", [part])[0])
        return text


class _Base(NamedTuple):
    event_id: object = None
    lists: dict[str, Any] = {}  # noqa: RUF012
    depth: int = 0
    #: Where its line ends in the file.
    position: int = 0


class _Bases(OrderedDict[tuple[object, object], _Base]):
    """The requests' lines that are within reach, oldest first."""

    def add(self, key: tuple[object, object], base: _Base) -> None:
        self[key] = base
        self.move_to_end(key)

    def forget_before(self, position: int) -> None:
        while self and next(iter(self.values())).position <= position:
            self.popitem(last=False)


class Joiner:
    """Makes the bytes that go to one file. A new one knows of no earlier line."""

    def __init__(self, *, standalone: bool = False) -> None:
        self._reach = 0 if standalone else _REACH
        #: By trace and span, and each trace's latest under None too.
        self._bases = _Bases()

    def join(self, lines: Iterable[Line], position: int) -> bytes:
        """`position` is the size of the file."""
        texts = []
        for line in lines:
            if self._bases:
                self._bases.forget_before(position - self._reach)
            texts.append(text := line if isinstance(line, bytes) else self._finish(line, position))
            position += len(text)
        return b"".join(texts)

    def _finish(self, line: RequestLine, position: int) -> bytes:
        base = self._bases.pop((line.trace_id, line.continues), None) or self._bases.get((line.trace_id, None))
        base = base if base and base.depth < _MAX_DEPTH else _Base()
        lists = {name: _against(base.lists.get(name, ()), items) for name, items in line.lists.items()}
        text, shares = line.text, any(type(piece) is list for pieces in lists.values() for piece in pieces)
        for name, pieces in lists.items():
            joined = b",".join(map(_in_version_2, pieces) if shares else pieces)
            text = text.replace(to_json(_PLACE + name), b"[%b]" % joined, 1)
        text = _VERSION_2 % (to_json(base.event_id), text) if shares else _VERSION_1 % text
        written = _Base(line.event_id, line.lists, base.depth + 1 if shares else 0, position + len(text))
        for span_id in (line.span_id, None):
            self._bases.add((line.trace_id, span_id), written)
        return text


def _against(base: tuple[bytes, ...], items: tuple[bytes, ...]) -> list[Any]:
    """The items, with a start and a stop in place of each stretch that `base` has too."""
    room = min(len(base), _MAX_SHARED)
    if room and items[:room] == base[:room]:
        return [[0, room], *items[room:]]
    places = {item: place for place, item in reversed(list(enumerate(base)))}
    pieces: list[Any] = []
    for item in items:
        if not (room and item in places):
            pieces.append(item)
            continue
        room -= 1
        if pieces and type(last := pieces[-1]) is list and base[last[1] : last[1] + 1] == (item,):
            last[1] += 1
        else:
            pieces.append([places[item], places[item] + 1])
    return pieces


def _in_version_2(piece: bytes | list[int]) -> bytes:
    """A tool's result is mostly the content of its message again, and then it is left out."""
    if isinstance(piece, list):
        return to_json({"same": piece})
    if b'"tool_result":{"output":' in piece:
        match message := json.loads(piece):
            case {"content": str(content), "tool_result": {"output": output} as result} if output == content:
                del result["output"]
                return to_json(message)
    return piece


class Damaged(NamedTuple):
    """An event that is read without some of its values."""

    event: bus.Event
    warnings: list[str]
    #: Its time was impossible, and is 0 here.
    is_timeless: bool


class Decoder:
    """Reads the lines of one file, in order."""

    def __init__(self) -> None:
        self._spans: KnownSpans = {}
        #: By trace and event.
        self._bases = _Bases()
        self._position = 0

    def decode(self, line: str) -> Iterator[bus.Event | Damaged | str]:
        """The events on a line, and the reason for each part of it that is none. No reason quotes the line."""
        if self._bases:  # twice a writer's reach, as other writers and tools may have added to the file
            self._bases.forget_before(self._position - 2 * _REACH)
        self._position += len(line)
        line = line.strip(_PADDING)
        if not line.isascii() and (undecodable := _UP_TO_LAST_BAD_BYTE.match(line)):
            yield from self._salvage(line[undecodable.end() :], "it is not UTF-8 text; save the file as UTF-8")
            return
        position = 0
        while position < len(line):
            try:
                value, position = _decode(line, position)
            except (ValueError, RecursionError):
                reason = "it is torn or invalid JSON" if line[position] == "{" else "it is not JSON"
                yield from self._salvage(line[position:], reason)
                return
            event = self._as_event(value)
            if isinstance(event, str) and position < len(line):
                yield from self._salvage(line[position:], "it is not JSON")
                return
            yield event
            while position < len(line) and line[position] in _PADDING:
                position += 1

    def _salvage(self, text: str, reason: str) -> Iterator[bus.Event | Damaged | str]:
        start = len(text)
        for _ in range(_MAX_OPENINGS):
            if (start := text.rfind(_OPENING, 0, start)) < 0:
                break
            try:
                value, end = _decode(text, start)
            except (ValueError, RecursionError):
                continue
            if end == len(text):
                yield from ("it is torn or foreign up to its last record, which is kept", self._as_event(value))
                return
        yield reason

    def _as_event(self, value: Any) -> bus.Event | Damaged | str:
        if not isinstance(value, dict):
            return "it is not a JSON object"
        version = value.get("format_version", 1)
        if type(version) not in (int, float) or not version >= 1:
            return "its format_version is not a version number"
        if version > _NEWEST_VERSION:
            raise RecordingError(f"format version {version} is newer than this eventbus reads; upgrade eventbus")
        impossible: list[str] = []
        try:
            if type(time := value.get("timestamp")) is float:  # a tool that holds every number as a double rewrote it
                value = json.loads(json.dumps(value), parse_float=_whole_if_possible)
                time = value["timestamp"]
            if is_timeless := isinstance(time, int | float) and not 0 <= time < _END_OF_TIME:
                value["timestamp"] = 0
            based_on, layouts = (str(value.pop("based_on", "")), _take_layouts(value)) if version > 1 else ("", {})
            event = rebuild(value, self._spans, impossible)
        except RecordingError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            return str(error)
        warnings = [
            f"{key} is impossible, so {'the usage' if 'token_usage' in key else 'it'} is read as unknown"
            for key in impossible
        ]
        if is_timeless:
            warnings.append("timestamp is impossible, so the time of a line beside it is used")
        if type(event) is bus.LlmGenerationRequestEvent:
            event = self._made_whole(event, based_on, layouts, warnings)
        elif isinstance(event, bus.ChargeEvent) and bus.is_masked(event.cost):
            event = _as_gap(event)
        return Damaged(event, warnings, is_timeless) if warnings else event

    def _made_whole(
        self, request: bus.LlmGenerationRequestEvent, based_on: str, layouts: dict[str, list[Any]], warnings: list[str]
    ) -> bus.Event:
        """The request with the very objects that its base has, so that a conversation is in memory once."""
        trace_id, depth = request.span and request.span.trace_id, 0
        if layouts:
            base, lists = self._bases.get((trace_id, based_on), _Base()), {}
            if (depth := base.depth + 1) > _MAX_DEPTH:
                raise RecordingError(f"it ends a chain of over {_MAX_DEPTH:,} references, which no recorder writes")
            for name, layout in layouts.items():
                own = iter(getattr(request if name == "new_parts" else request.prompt, name) or ())
                lists[name], is_cut = _filled_in(layout, own, base.lists.get(name, ()), _LISTS[name])
                warnings += ["its request is cut, as an earlier line that it needs is not in this file"] * is_cut
            request = with_lists(request, lists)
        if lists := _lists_of(request):
            self._bases.add((trace_id, request.event_id), _Base(None, lists, depth, self._position))
        return request


def _take_layouts(info: dict[str, Any]) -> dict[str, list[Any]]:
    """Takes the references out of a line's lists. A layout has a range for each, and None for each item that stays."""
    layouts = {}
    for name in _LISTS:
        if type(items := _holder(info, name).get(name)) is list and any(layout := list(map(_read_piece, items))):
            if sum(map(len, filter(None, layout))) > _MAX_SHARED:
                raise RecordingError(f"it refers to over {_MAX_SHARED:,} items, which no recorder does")
            _holder(info, name)[name] = [item for item, shared in zip(items, layout, strict=True) if not shared]
            layouts[name] = layout
    return layouts


def _read_piece(item: object) -> range | None:
    """The range that it refers to, if it is a reference. A message gets back the result that was left out."""
    match item:
        case {"content": content, "tool_result": dict(result)}:
            result.setdefault("output", content)
        case {"same": [int(start), int(stop)]} if 0 <= start < stop < 2**31:
            return range(start, stop)
        case {"same": _}:
            raise ValueError("it has a reference that is no range")
    return None


def _filled_in(
    layout: list[range | None], own: Iterator[object], base: Sequence[object], missing: Callable[[], object]
) -> tuple[list[object], bool]:
    """Also says whether it is cut. Each missing item gets a marker, so that later references keep their places."""
    items: list[object] = []
    is_cut = False
    for shared in layout:
        found = base[shared.start : shared.stop] if shared else list(islice(own, 1))
        items += found
        if shared and len(found) < len(shared):
            items += [missing()] * (len(shared) - len(found))
            is_cut = True
    return items, is_cut


def _as_gap(charge: bus.ChargeEvent) -> bus.Event:
    """A charge has no way to be unknown. As a paid call without usage, it shows in every total that lacks it."""
    envelope: dict[str, Any] = {"event_id": charge.event_id, "timestamp": charge.timestamp, "span": charge.span}
    return bus.ModelCallEndEvent(operation="charge", model=charge.name or "charge", **envelope)


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
