"""Two runs side by side: which span stands for which, and how each pair differs."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from difflib import SequenceMatcher
from functools import cache
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from eventbus import MASK, MASKED, UNMASKED, FeedbackEvent, MaskingPolicy
from eventbus.recording._report.summary import kind_and_name
from eventbus.recording._report.tree import Node, Run

# How many siblings ahead a match is looked for. One further on shows as a move.
_WINDOW = 200
_NOT_CONTENT = ("exception.traceback", "metadata.")
_CALL_IDS = frozenset("tool_request_id tool_call_id tool_use_id".split())
# A message, a reply or a tool call is known by one of these sets of keys. Another dict's `id` is the user's data.
_ENVELOPES = [
    set(keys.split(","))
    for keys in "role,content role,parts type,content model,choices type,function name,inputs name,args".split()
]
_STAMPS = frozenset("id created created_at timestamp response_metadata".split())


class Pair(NamedTuple):
    old: Node | None
    new: Node | None
    depth: int
    is_moved: bool = False


class Change(NamedTuple):
    """The first place where one field's two values differ."""

    key: str
    path: tuple[str | int, ...]
    is_input: bool


def align(old: Run, new: Run) -> Iterator[Pair]:
    """Depth first. Work that ran side by side may begin in any order, so its order is no difference."""
    named = cache(kind_and_name)
    pending = _pair(old.roots, new.roots, 0, named)[::-1]
    while pending:
        yield (pair := pending.pop())
        children = (node.children if node else [] for node in (pair.old, pair.new))
        pending += _pair(next(children), next(children), pair.depth + 1, named)[::-1]


def _pair(olds: list[Node], news: list[Node], depth: int, named: Callable[[Node], tuple[str, str]]) -> list[Pair]:
    olds, news = ([node for node in nodes if not isinstance(node.start, FeedbackEvent)] for nodes in (olds, news))
    if not (olds and news):
        return [*(Pair(node, None, depth) for node in olds), *(Pair(None, node, depth) for node in news)]
    parallel: set[Node] = set()
    olds, news = (_in_fixed_order(nodes, named, parallel) for nodes in (olds, news))
    gaps = _match([(olds, news)], lambda node: (named(node), input_of(node)))
    pairs = _flatten(_match(gaps, named))
    # What is dropped in one place and added in another has moved.
    added: defaultdict[Hashable, deque[Node]] = defaultdict(deque)
    for one, other in pairs:
        if other and not one:
            added[named(other)].append(other)
    moved = {added[named(one)].popleft(): one for one, other in pairs if one and not other and added[named(one)]}
    moved_from = set(moved.values())
    rest: list[Any] = []
    for one, other in pairs:
        if other in moved:
            rest.append(Pair(moved[other], other, depth, parallel.isdisjoint((moved[other], other))))
        elif one and other:
            rest.append(Pair(one, other, depth))
        elif one not in moved_from:
            if not rest or isinstance(rest[-1], Pair):
                rest.append(([], []))
            rest[-1][one is None].append(one or other)
    # Another model in the same place is a change. Another tool is not.
    rest = _match(rest, lambda node: 0 if depth == 0 else "llm" if named(node)[0] == "llm" else node)
    return [one if isinstance(one, Pair) else Pair(one[0], one[1], depth) for one in _flatten(rest)]


def _match(parts: list[Any], key: Callable[[Node], Hashable]) -> list[Any]:
    """A part is a pair of nodes, or a pair of lists that are yet to be matched."""
    matched: list[Any] = []
    for part in parts:
        if not isinstance(part[0], list):
            matched.append(part)
            continue
        olds, news = part
        for is_equal, ours, theirs in blocks(list(map(key, olds)), list(map(key, news))):
            matched += zip(olds[ours], news[theirs], strict=True) if is_equal else [(olds[ours], news[theirs])]
    return matched


def blocks(ours: list[Hashable], theirs: list[Hashable]) -> Iterator[tuple[bool, slice, slice]]:
    """A common beginning is matched first, even where a longer match lies elsewhere: it says where runs part."""
    at = their_at = 0
    while at < len(ours) or their_at < len(theirs):
        one, other = ours[at : at + _WINDOW], theirs[their_at : their_at + _WINDOW]
        same = sum(takewhile(bool, map(eq, one, other)))
        skip = their_skip = 0
        if not same:
            skip, their_skip, same = SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()[0]
            yield False, slice(at, at + skip), slice(their_at, their_at + their_skip)
        at, their_at = at + skip + same, their_at + their_skip + same
        yield True, slice(at - same, at), slice(their_at - same, their_at)


def _flatten(parts: list[Any]) -> list[Any]:
    pairs: list[Any] = []
    for part in parts:
        is_gap = isinstance(part[0], list)
        pairs += [*((node, None) for node in part[0]), *((None, node) for node in part[1])] if is_gap else [part]
    return pairs


def waves_of(nodes: list[Node]) -> list[list[Node]]:
    """Siblings, in groups that ran side by side."""
    waves: list[list[Node]] = []
    ended = 0
    for node in nodes:
        if not waves or node.began >= ended:
            waves.append([])
        waves[-1].append(node)
        ended = max(ended, node.ended)
    return waves


def _in_fixed_order(nodes: list[Node], named: Callable[[Node], tuple[str, str]], parallel: set[Node]) -> list[Node]:
    waves = waves_of(nodes)
    for wave in waves:
        if len(wave) > 1:
            wave.sort(key=lambda node: (named(node), input_of(node)))
            parallel.update(wave)
    return [node for wave in waves for node in wave]


def input_of(node: Node, key: str | None = None) -> str:
    """The content of its start, or one field of that, as text to compare."""
    content = _content(node.start, UNMASKED)
    return json.dumps(content.get(key) if key else content, sort_keys=True)


def content_of(node: Node, masking: MaskingPolicy = UNMASKED) -> dict[str, Any]:
    """What the default policy would mask, without ids and times."""
    return _content(node.start, masking) | _content(node.end, masking)


def _content(event: Any, masking: MaskingPolicy) -> dict[str, Any]:
    if event is None:
        return {}
    masked = event.to_tracing_info()
    return {
        key: _without_stamps(value)
        for key, value in event.to_tracing_info(masking=masking).items()
        if masked.get(key) == MASK and not key.startswith(_NOT_CONTENT)
    }


def _without_stamps(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_stamps, value))
    if not isinstance(value, dict):
        return value
    ignored = _CALL_IDS | _STAMPS if any(keys <= value.keys() for keys in _ENVELOPES) else _CALL_IDS
    if "type" in value:  # an item of the Responses API
        ignored |= {"call_id"}
    return {key: _without_stamps(item) for key, item in value.items() if key not in ignored}


def changed_content(old: Node, new: Node) -> Iterator[Change]:
    """What either file masked is no difference."""
    ours, theirs = content_of(old), content_of(new)
    for key in ours:
        if key in theirs and (path := _first_difference(ours[key], theirs[key])) is not None:
            yield Change(key, path, key in _content(old.start, MASKED))


def _first_difference(one: Any, other: Any) -> tuple[str | int, ...] | None:
    if MASK in (one, other):
        return None
    if isinstance(one, list) and isinstance(other, list):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return None if one == other and isinstance(one, bool) == isinstance(other, bool) else ()
    for key in one | other:
        if key not in one or key not in other:
            return (key,)
        if (path := _first_difference(one[key], other[key])) is not None:
            return (key, *path)
    return None
