"""Finds the recorded call that a live one repeats, though ids differ and the recording is redacted."""

import functools
import json
import operator
import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from eventbus import MASK, REDACTED, UNMASKED, LlmModel, MaskingPolicy, Prompt, ToolRequest
from eventbus._formats.usage import field_at
from eventbus._records.masking.shapes import PERSONAL_KINDS
from eventbus._text.terminal import clip

#: What is compared of a call: for each thing that it says, who says it and what.
Lines = tuple[tuple[str, str], ...]
_Item = TypeVar("_Item")
_PERSONAL = re.compile(rf"\[REDACTED:({'|'.join(sorted(PERSONAL_KINDS))})\]")
_WITHHELD = re.compile(rf"(?!{_PERSONAL.pattern.replace('(', '(?:')})\[REDACTED:\w+\]|{re.escape(MASK)}")
# Looser than the redactor's own shapes, since a policy may have had a pattern of its own for the kind.
_ADDRESS, _NUMBER = r"\S{1,256}@\S{1,256}", r"[^a-z\n]{1,64}"
#: What tells apart the calls that have one key.
Traits = tuple[Hashable, ...]
_ROLES = {"human": "user", "ai": "assistant", "developer": "system"}
_CONTEXT = 40


def lines_of(subject: Prompt | ToolRequest, masking: MaskingPolicy = UNMASKED) -> Lines:
    """Ids, media, reasoning and hosted tools' work are left out, since playback does not bring those back."""
    if isinstance(subject, ToolRequest):
        return ((f"a call of {subject.name}", _as_text(masking.apply(subject.args))),)
    lines: list[tuple[str, str]] = []
    for message in masking.apply(subject.messages):
        for speaker, text in _lines_of_message(message) if isinstance(message, dict) else [("unknown", str(message))]:
            # One format has a message for each part of a reply, and another has them all in one.
            if speaker == "assistant" and lines and lines[-1][0] == speaker:
                text = lines.pop()[1] + text
            lines.append((speaker, text))
    return tuple(lines)


def _lines_of_message(message: dict[str, Any]) -> Iterator[tuple[str, str]]:
    role, content = message.get("role", ""), message.get("content") or ""
    if isinstance(content, list):
        texts = (
            part.get("text") if isinstance(part, dict) and "reasoning" not in str(part.get("type")) else part
            for part in content
        )
        content = "".join(text for text in texts if isinstance(text, str))
    if result := message.get("tool_result"):
        yield "a tool's result", _as_text(content or result.get("output"))
    elif content:
        yield _ROLES.get(role, role), str(content)
    for request in message.get("tool_requests") or ():
        yield f"a call of {request['name']}", _as_text(request.get("inputs"))


def _as_text(value: object) -> str:
    """JSON compares equal however it is spaced or ordered."""
    if isinstance(value, str) and value[:1] in ("{", "["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _fits(recorded: str, live: str) -> bool:
    """Personal data matches other data of its kind. A secret matches any text, as a test has another in its place."""
    if recorded == live or not (marks := [at for mark in ("[REDACTED:", MASK) if (at := recorded.find(mark)) >= 0]):
        return recorded == live
    if not live.startswith(recorded[: min(marks)]):
        return False
    position = 0
    for piece in _pieces(recorded):
        if (found := piece.search(live, position)) is None:
            return False
        position = found.end()
    return True


@functools.lru_cache(maxsize=256)
def _pieces(recorded: str) -> list[re.Pattern[str]]:
    """The text between the secrets. One pattern for all of it could take very long to fail."""
    patterns = []
    for piece in _WITHHELD.split(recorded):
        parts = _PERSONAL.split(piece)
        shapes = [rf"(?:\[REDACTED:{kind}\]|{_ADDRESS if kind == 'email' else _NUMBER}?)" for kind in parts[1::2]]
        patterns.append("".join(re.escape(text) + shape for text, shape in zip(parts[::2], [*shapes, ""], strict=True)))
    patterns[0] = r"\A" + patterns[0]
    patterns[-1] += r"\Z"
    return list(map(re.compile, patterns))


def traits_of(model: LlmModel, prompt: Prompt, agent: tuple[str, ...]) -> Traits:
    """A program may put one question to several models or agents, or about several pictures."""
    contents = [message.content for message in prompt.messages if not isinstance(message.content, str)]
    media = [part for content in contents for part in content or () if not field_at(part, "text")]
    tools = tuple(tool.name for tool in prompt.tools)
    return model.model_id, agent, tools, _as_text(REDACTED.apply(media)) if media else ""


def _agreeing(recorded: Lines, live: Lines) -> int:
    """How many lines agree, from the first."""
    pairs = zip(recorded, live, strict=False)
    return next(
        (at for at, (one, other) in enumerate(pairs) if one[0] != other[0] or not _fits(one[1], other[1])),
        min(len(recorded), len(live)),
    )


class Pool(Generic[_Item]):
    """Recorded items by key. Of those with one key, the first whose traits agree best is taken."""

    def __init__(self, keyed: Iterable[tuple[Hashable, Traits, _Item]]) -> None:
        self._queues: dict[Any, dict[Traits, deque[tuple[int, _Item]]]] = {}
        for number, (key, traits, item) in enumerate(keyed):
            self._queues.setdefault(key, {}).setdefault(traits, deque()).append((number, item))

    def __iter__(self) -> Iterator[_Item]:
        return (item for alike in self._queues.values() for queue in alike.values() for _, item in queue)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def take(self, key: Hashable, traits: Traits = ()) -> _Item | None:
        if (alike := self._queues.get(key)) is None:
            return None
        if traits not in alike:
            live = traits
            traits = max(alike, key=lambda each: (tuple(map(operator.eq, each, live)), -alike[each][0][0]))
        _, item = alike[traits].popleft()
        if not alike[traits]:
            del alike[traits]
        if not alike:
            del self._queues[key]
        return item

    def take_like(self, subjects: list[Any], traits: Traits = ()) -> _Item | None:
        """For a pool whose keys are `Lines`. `subjects` are one call as each layer saw it."""
        seen = []
        for masking in (UNMASKED, REDACTED):
            for subject in subjects:
                seen.append(live := lines_of(subject, masking))
                if (item := self.take(live, traits)) is not None:
                    return item
        fitting = (key for key in self._queues for live in seen if len(key) == len(live) == _agreeing(key, live))
        return self.take(next(fitting, None), traits)

    def difference(self, subjects: list[Any]) -> str:
        """The first place where the nearest recorded call differs, redacted."""
        pairs = [(key, lines_of(subject, REDACTED)) for key in self._queues for subject in subjects]
        recorded, live = max(pairs, key=_nearness)
        at = _agreeing(recorded, live)
        (speaker, was), (now_speaker, now) = (
            lines[at] if at < len(lines) else ("nothing", "") for lines in (recorded, live)
        )
        was = REDACTED.apply(was)
        start = max(_common_length(was, now) - _CONTEXT, 0) if speaker == now_speaker else 0
        shown = [f"{'…' * bool(start)}{clip(text[start:], 3 * _CONTEXT)}" for text in (was, now)]
        rows = f"  recorded ({speaker}): {shown[0]}\n  now      ({now_speaker}): {shown[1]}"
        return f"The nearest differs at item {at + 1}:\n{rows}"


def _nearness(pair: tuple[Lines, Lines]) -> tuple[int, int, int]:
    at = _agreeing(*pair)
    shared = _common_length(*(" ".join(lines[at]) if at < len(lines) else "" for lines in pair))
    return at, shared, -abs(len(pair[0]) - len(pair[1]))


def _common_length(one: str, other: str) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
