"""What playback and resume share: finding the recorded call that a live one repeats, and standing in for tools."""

import itertools
import json
import operator
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from eventbus import UNMASKED, MaskingPolicy, Prompt, RunStopped, Span, ToolRequest
from eventbus._core.delivery import is_refused_already
from eventbus._core.errors import ToolAnswer
from eventbus._support.fork import new_lock
from eventbus._wire.answers import Answerer, answerers_here

#: Content as it is, at any size.
WHOLE = UNMASKED.derive(max_depth=200, max_values=sys.maxsize // 2, max_text=sys.maxsize // 2)
#: What is compared of a call: for each thing that it says, who says it and what.
Lines = tuple[tuple[str, str], ...]
#: What tells apart the calls that have one key, weightiest first.
Traits = tuple[Hashable, ...]
_Item = TypeVar("_Item")

_ROLES = {"human": "user", "ai": "assistant", "developer": "system"}
_MONTH = (
    "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:tember)?|Oct(?:ober)?"
    "|(?:Nov|Dec)(?:ember)?)"
)
_DAY = r"\d\d?(?:st|nd|rd|th)?"
_DATES = (
    r"\d{4}[-/]\d\d?[-/]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}",
    rf"(?:{_MONTH} +{_DAY}|{_DAY} (?:of )?{_MONTH})\b(?:,? \d{{4}})?",
    rf"{_MONTH} \d{{4}}",
)
_STAMP = re.compile(
    r"\b(?P<UUID>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})\b"
    rf"|\b(?P<date>(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:\w{{0,3}}day)?,? )?(?:{'|'.join(_DATES)})(?!\d)"
    r"|(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b)"
    r"|(?:\b|(?<=\dT))(?P<time>\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm]\b|Z|[+-]\d\d:?\d\d| \d{4})?)(?!\d)"
)
# An object with no repr of its own shows its address, which no other process repeats.
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_MAX_COMPARED = 100


class Wording(NamedTuple):
    """Ids, reasoning and hosted tools' work are left out, since a client may not send those back as they were."""

    lines: Lines
    #: The dates, times and UUIDs of system prompts. `lines` has only their kinds.
    stamps: tuple[str, ...] = ()
    #: The parts that are not text.
    media: tuple[object, ...] = ()


def wording_of(subject: Prompt | ToolRequest, masking: MaskingPolicy = WHOLE) -> Wording:
    if isinstance(subject, ToolRequest):
        return Wording(((f"a call of {subject.name}", _ADDRESS.sub("", _as_text(masking.apply(subject.args)))),))
    lines: list[tuple[str, str]] = []
    stamps: list[str] = []
    media: list[object] = []
    # A conversation's prompts share their messages, so each message keeps its own wording.
    kept_as = f"_wording_{masking.content}"
    for message in subject.messages:
        kept = getattr(message, "__dict__", {})
        if kept_as not in kept:
            kept[kept_as] = wording_of_message(masking.apply(message))
        said, its_stamps, its_media = kept[kept_as]
        # One format has a message for each part of a reply, and another has them all in one.
        if lines and said and lines[-1][0] == said[0][0] == "assistant":
            said = (("assistant", lines.pop()[1] + said[0][1]), *said[1:])
        lines += said
        stamps += its_stamps
        media += its_media
    return Wording(tuple(lines), tuple(stamps), tuple(media))


def wording_of_message(message: Any) -> Wording:
    """`message` is JSON data."""
    if not isinstance(message, dict):
        return Wording((("unknown", str(message)),))
    role, content = str(message.get("role")), message.get("content") or ""
    role, texts, media, stamps = _ROLES.get(role, role), [], [], []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and "reasoning" in str(part.get("type")):
            continue
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            texts.append(text)
        elif role != "assistant":
            media.append(part)
    text = "".join(texts)
    if role == "system":
        stamps = [found[0] for found in _STAMP.finditer(text)]
        text = _STAMP.sub(lambda found: f"[any {found.lastgroup}]", text)
    lines = [(role, text)] if text else []
    if result := message.get("tool_result"):
        lines = [("a tool's result", _as_text(text or result.get("output")))]
    for request in message.get("tool_requests") or ():
        lines.append((f"a call of {request['name']}", _as_text(request.get("inputs"))))
    return Wording(tuple(lines), tuple(stamps), tuple(media))


def _as_text(value: object) -> str:
    """JSON compares equal however it is spaced or ordered."""
    if isinstance(value, str) and value[:1] in ("{", "["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


class Pool(Generic[_Item]):
    """Recorded items by key, each to be taken once. Its owner does the locking."""

    def __init__(self) -> None:
        self.by_key: dict[Any, list[tuple[Traits, _Item]]] = {}

    def __iter__(self) -> Iterator[_Item]:
        return (item for alike in self.by_key.values() for _, item in alike)

    def add(self, key: Hashable, traits: Traits, item: _Item) -> None:
        self.by_key.setdefault(key, []).append((traits, item))

    def take(self, key: Hashable, traits: Traits = (), fits: Callable[[_Item], bool] = bool) -> _Item | None:
        """Of the items that have this key and fit, the first whose traits agree best."""
        alike = self.by_key.get(key, [])
        fitting = (at for at, (_, item) in enumerate(alike) if fits(item))
        exact = (at for at, (its_traits, item) in enumerate(alike) if its_traits == traits and fits(item))
        if not (places := [*itertools.islice(exact, 1)] or [*itertools.islice(fitting, _MAX_COMPARED)]):
            return None
        _, item = alike.pop(max(places, key=lambda at: tuple(map(operator.eq, alike[at][0], traits))))
        if not alike:
            del self.by_key[key]
        return item


class RecordedTool(ToolAnswer):
    """A tool's recorded outcome. Where no producer takes it, a subclass is the error that says so."""

    stands_in = True
    was_given = False

    def __init__(self, message: str, result: object = None, error: BaseException | None = None) -> None:
        super().__init__(message)
        self._result, self._error = result, error

    def give(self) -> Any:
        self.was_given = True
        if self._error:
            raise self._error from None
        return self._result


class Replayer(Answerer):
    """Answers model requests from a file, and stands in for tools."""

    refuses_starts = True

    def __init__(self) -> None:
        self._lock = new_lock()
        #: The answers that were raised at tools' starts, by their spans' ids.
        self._stand_ins: dict[str | None, RecordedTool] = {}

    def first_failure(self) -> RunStopped | None:
        return self.failure or next((each for each in self._stand_ins.copy().values() if not each.was_given), None)

    def _decides_on_tool(self) -> bool:
        """Of several blocks of one kind the innermost does, unless a guard has refused the tool already."""
        innermost = next((each for each in answerers_here() if type(each) is type(self)), self)
        return innermost is self and not is_refused_already()


def tool_names(given: object, rule: str) -> frozenset[str]:
    """`rule` begins the error's message."""
    names: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"{rule} a list of tools' names, not {given!r}")
    return frozenset(names)


def agent_at(span: Span | None) -> tuple[str, ...]:
    return span.agent_path if span else ()
