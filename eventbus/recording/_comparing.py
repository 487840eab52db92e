"""Two recordings side by side: which run stands for which, which span for which, and where their content differs."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from eventbus import (
    MASK,
    REDACTED,
    UNMASKED,
    Event,
    FeedbackEvent,
    LlmGenerationRequestEvent,
    MaskingPolicy,
    StartSpanEvent,
    ToolExecutionResultEvent,
    ToolExecutionStartEvent,
)
from eventbus._records.masking.values import TRUNCATED
from eventbus.recording._lines import Tracer, with_lists
from eventbus.recording._outcomes import http_response_in
from eventbus.recording._page_data import question_in
from eventbus.recording._summary import ending_of, kind_and_name
from eventbus.recording._tree import Node, Run

# How many siblings ahead a match is looked for. One further on shows as a move.
_WINDOW = 200
ARGUMENTS = "tool_request.inputs"
_HIDDEN = re.compile("|".join(map(re.escape, [MASK, TRUNCATED, "[REDACTED:"])))
_NOT_CONTENT = ("exception.traceback", "metadata.")
_CALL_IDS = frozenset("tool_request_id tool_call_id tool_use_id".split())
# A message, a reply or a tool call is known by one of these sets of keys. Another dict's `id` is the user's data.
_ENVELOPES = [
    set(keys.split(","))
    for keys in "role,content role,parts type,content model,choices type,function name,inputs name,args".split()
]
_STAMPS = frozenset("id created created_at timestamp response_metadata".split())

# An event's content, and apart from that its prompt's lists.
_Content = tuple[dict[str, Any], dict[str, tuple[bytes, ...]]]
_starts: WeakKeyDictionary[Node, _Content] = WeakKeyDictionary()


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
    gaps = _match([(olds, news)], lambda node: (named(node), _input_of(node)))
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
    # Another model in the same place is a change, and so is another name for the whole run. Another tool is not.
    is_outermost = depth == 0 and len(olds) == len(news) == 1
    rest = _match(rest, lambda node: "same" if is_outermost or named(node)[0] == "llm" else node)
    return [one if isinstance(one, Pair) else Pair(one[0], one[1], depth) for one in _flatten(rest)]


def _match(parts: list[Any], key: Callable[[Node], Hashable]) -> list[Any]:
    """A part is a pair of nodes, or a pair of lists that are yet to be matched."""
    matched: list[Any] = []
    for part in parts:
        if not isinstance(part[0], list):
            matched.append(part)
            continue
        olds, news = part
        for is_equal, ours, theirs in _blocks(list(map(key, olds)), list(map(key, news))):
            matched += zip(olds[ours], news[theirs], strict=True) if is_equal else [(olds[ours], news[theirs])]
    return matched


def _blocks(ours: list[Hashable], theirs: list[Hashable]) -> Iterator[tuple[bool, slice, slice]]:
    """A common beginning is matched first, even where a longer match lies elsewhere: it says where runs part."""
    numbers: dict[Hashable, int] = {}  # a key that holds a whole conversation is slow to hash again and again
    ours, theirs = ([numbers.setdefault(key, len(numbers)) for key in keys] for keys in (ours, theirs))
    at = their_at = 0
    while at < len(ours) or their_at < len(theirs):
        one, other = ours[at : at + _WINDOW], theirs[their_at : their_at + _WINDOW]
        same = _common_length(one, other)
        found = [(0, 0, same)] if same else SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()
        # Matches far into the window may be wrong, for want of what follows it. The last block only marks its end.
        start, their_start = at, their_at
        for skip, their_skip, same in [found[0], *(block for block in found[1:-1] if max(block[:2]) < _WINDOW / 2)]:
            yield False, slice(at, start + skip), slice(their_at, their_start + their_skip)
            at, their_at = start + skip + same, their_start + their_skip + same
            yield True, slice(at - same, at), slice(their_at - same, their_at)


def _flatten(parts: list[Any]) -> list[Any]:
    pairs: list[Any] = []
    for part in parts:
        is_gap = isinstance(part[0], list)
        pairs += [*((node, None) for node in part[0]), *((None, node) for node in part[1])] if is_gap else [part]
    return pairs


def _waves_of(nodes: list[Node]) -> list[list[Node]]:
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
    waves = _waves_of(nodes)
    for wave in waves:
        if len(wave) > 1:
            wave.sort(key=lambda node: (named(node), _input_of(node)))
            parallel.update(wave)
    return [node for wave in waves for node in wave]


def _input_of(node: Node) -> tuple[Any, ...]:
    """The content of its start, in a form that can be sorted and hashed."""
    content, lists = _start_of(node)
    return json.dumps(content, sort_keys=True), *lists.values()


def content_of(node: Node, masking: MaskingPolicy = UNMASKED) -> dict[str, Any]:
    """What the default policy would mask, without ids and times. A prompt's messages and tools are JSON bytes."""
    content, lists = _start_of(node) if masking is UNMASKED else _content(node.start, masking)
    return content | ({"prompt": content["prompt"] | lists} if lists else {}) | _content(node.end, masking)[0]


def _start_of(node: Node) -> _Content:
    return _starts.get(node) or _starts.setdefault(node, _content(node.start, UNMASKED))


@cache
def _tracer(masking: MaskingPolicy) -> Tracer:
    return Tracer(masking, lambda item: json.dumps(_without_stamps(item), sort_keys=True).encode())


def _content(event: Event | None, masking: MaskingPolicy) -> _Content:
    if event is None:
        return {}, {}
    if type(event) is LlmGenerationRequestEvent:
        event = with_lists(event, {"new_parts": None})  # which may be long, and is no content
    masked, (info, lists) = event.to_tracing_info(), _tracer(masking).split(event)
    keys = [key for key in info if masked.get(key) == MASK and not key.startswith(_NOT_CONTENT)]
    return {key: _without_stamps(info[key]) for key in keys}, lists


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
        if key in theirs and (path := first_difference(ours[key], theirs[key])) is not None:
            yield Change(key, path, key in _start_of(old)[0])


def first_difference(one: Any, other: Any) -> tuple[str | int, ...] | None:
    """The path to the first place where two JSON values differ, if they do."""
    one, other = (json.loads(value) if isinstance(value, bytes) else value for value in (one, other))
    if MASK in (one, other):
        return None
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        same = _common_length(one, other) if isinstance(one, tuple) else 0
        one, other = dict(enumerate(one[same:], same)), dict(enumerate(other[same:], same))
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return None if one == other and isinstance(one, bool) == isinstance(other, bool) else ()
    for key in one | other:
        if key not in one or key not in other:
            return (key,)
        if (path := first_difference(one[key], other[key])) is not None:
            return (key, *path)
    return None


def _common_length(one: Iterable[object], other: Iterable[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _arguments_of(node: Node) -> str:
    return json.dumps(_start_of(node)[0].get(ARGUMENTS, MASK), sort_keys=True)


def hides_arguments(run: Run) -> bool:
    """Whether any part of a tool's arguments is masked, redacted or cut, so that a change there would not show."""
    return any(_HIDDEN.search(_arguments_of(node)) for node in run.nodes if node.start and _is_tool(node))


def align_tools(old: Run, new: Run) -> Iterator[Pair]:
    """In the new run's order, with a dropped call after the one that it followed."""
    (olds, old_parallel), (news, new_parallel) = _tools_of(old), _tools_of(new)
    knows_arguments = all(_arguments_of(node) != json.dumps(MASK) for node in olds + news if node.start)

    @cache
    def facts(node: Node) -> tuple[str, str, str]:
        return kind_and_name(node)[1], _arguments_of(node) if knows_arguments else "", ending_of(node)

    partners: dict[Node, Node] = {}
    for is_equal, ours, theirs in _blocks(list(map(facts, olds)), list(map(facts, news))):
        if is_equal:
            partners.update(zip(news[theirs], olds[ours], strict=True))

    def match_the_rest(key: Callable[[Node], Hashable]) -> dict[Node, Node]:
        taken = set(partners.values())
        found = _match_by((one for one in olds if one not in taken), (one for one in news if one not in partners), key)
        partners.update(found)
        return found

    out_of_order = match_the_rest(facts)
    match_the_rest(lambda node: facts(node)[:2])
    match_the_rest(lambda node: facts(node)[0])
    dropped = _dropped_after(olds, set(partners.values()))
    yield from dropped[None]
    for node in news:
        partner = partners.get(node)
        is_moved = node in out_of_order and node not in new_parallel and partner not in old_parallel
        yield Pair(partner, node, 0, is_moved)
        yield from dropped[partner] if partner else ()


def _dropped_after(olds: list[Node], kept: set[Node]) -> dict[Node | None, list[Pair]]:
    dropped: dict[Node | None, list[Pair]] = {None: []}
    following = dropped[None]
    for node in olds:
        if node in kept:
            dropped[node] = following = []
        else:
            following.append(Pair(node, None, 0))
    return dropped


def _is_tool(node: Node) -> bool:
    return isinstance(node.subject, ToolExecutionStartEvent | ToolExecutionResultEvent)


def _tools_of(run: Run) -> tuple[list[Node], set[Node]]:
    """The tool calls, and the nodes whose place among them is a matter of chance, as they were in parallel work."""
    with_tools: set[Node] = set()
    for node in reversed(run.nodes):
        if _is_tool(node) or not with_tools.isdisjoint(node.children):
            with_tools.add(node)

    def side_by_side(nodes: list[Node]) -> list[Node]:
        waves = _waves_of([node for node in nodes if node in with_tools])
        return [node for wave in waves if len(wave) > 1 for node in wave]

    parallel = set(side_by_side(run.roots))
    for node in run.nodes:
        parallel.update(node.children if node in parallel else side_by_side(node.children))
    return list(filter(_is_tool, run.nodes)), parallel


_Item = TypeVar("_Item")


class Partners(NamedTuple):
    old: Run
    new: Run
    #: Whether only their order says that they belong together, as an input is masked or there is none.
    is_by_order: bool = False


class _Identity(NamedTuple):
    name: str
    tags: frozenset[str]
    #: The first input, and of that what the user said. Both are empty where the recording has none.
    input: tuple[Any, ...]
    question: str


def _match_by(olds: Iterable[_Item], news: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[_Item, _Item]:
    """Each new item's old partner. Those with equal keys are taken in order."""
    waiting: defaultdict[Hashable, deque[_Item]] = defaultdict(deque)
    for old in olds:
        waiting[key(old)].append(old)
    return {new: queue.popleft() for new in news if (queue := waiting.get(key(new)))}


def pair_runs(olds: list[Run], news: list[Run]) -> tuple[list[Partners], list[Run], list[Run]]:
    """Returns the pairs in the new order, then the old and the new runs that have no partner."""
    identity = cache(_identity)
    pairs: dict[Run, Partners] = {}
    taken: set[Run] = set()

    def match(field: str, old_has_input: bool | None, new_has_input: bool | None) -> None:
        def left(runs: list[Run], has_input: bool | None) -> list[Run]:
            return [run for run in runs if run not in taken and has_input in (None, bool(identity(run).question))]

        # Tags settle which of several like runs belong together, and keep no pair apart.
        for fields in ((field, "name", "tags"), (field, "name")):
            keys = {run: tuple(getattr(identity(run), name) for name in fields) for run in (*olds, *news)}
            for new, old in _match_by(left(olds, old_has_input), left(news, new_has_input), keys.get).items():
                pairs[new] = Partners(old, new, field == "name")
                taken.update((old, new))

    match("input", True, True)
    match("question", True, True)
    for has_input in ((False, False), (False, None), (None, False)):
        match("name", *has_input)
    alone = [[run for run in runs if run not in taken] for runs in (olds, news)]
    return [pairs[run] for run in news if run in pairs], alone[0], alone[1]


def name_of_run(run: Run) -> str:
    """That of its first span, with a web request's route."""
    routes = (info.get("route") for event in run.events if (info := http_response_in(event)))
    return " ".join(filter(None, [kind_and_name(run.roots[0])[1], str(next(routes, None) or "")]))


def _identity(run: Run) -> _Identity:
    for node in run.nodes:
        # The question is redacted, so that a redacted recording pairs with an unmasked one.
        if isinstance(node.start, StartSpanEvent) and (
            question := question_in(node.start.to_tracing_info(masking=REDACTED))
        ):
            return _Identity(name_of_run(run), frozenset(run.tags), _input_of(node), question)
    return _Identity(name_of_run(run), frozenset(run.tags), (), "")
