"""Two recordings side by side: which run stands for which, which span for which, and where their content differs."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import chain, takewhile
from operator import is_not
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import eventbus
from eventbus import MASK, REDACTED, UNMASKED, Event, FeedbackEvent, MaskingPolicy, StartSpanEvent
from eventbus._records.masking.policy import TRUNCATED
from eventbus._spans.conversation import common_length
from eventbus._spend.stats import kind_of
from eventbus.recording._lines import Tracer, with_lists
from eventbus.recording._page_data import question_in
from eventbus.recording._summary import ending_of, kind_and_name
from eventbus.recording._tree import Node, Run

# How many siblings ahead a match is looked for. One further on shows as a move.
_WINDOW = 200
ARGUMENTS = "tool_request.inputs"
_HIDDEN = re.compile("|".join(map(re.escape, [MASK, TRUNCATED, "[REDACTED:"])))
_NOT_CONTENT = ("exception.traceback", "metadata.")
_NOT_SAID = ("response_id", "token_usage", "reported_cost", "cache_miss_reason", "provider_reply")
_CALL_IDS = frozenset("tool_request_id tool_call_id tool_use_id".split())
# A message, a reply or a tool call is known by one of these sets of keys. Another dict's `id` is the user's data.
_ENVELOPES = [
    set(keys.split(","))
    for keys in "role,content role,parts type,content model,choices type,function name,inputs name,args".split()
]
_STAMPS = frozenset("id created created_at timestamp response_metadata".split())

_Item = TypeVar("_Item")
# An event's content, and apart from that its prompt's lists.
_Content = tuple[dict[str, Any], dict[str, tuple[bytes, ...]]]
_starts: WeakKeyDictionary[Node, _Content] = WeakKeyDictionary()


class Pair(NamedTuple):
    old: Node | None
    new: Node | None
    depth: int
    is_moved: bool = False


class Difference(NamedTuple):
    """The first place where one field's two values differ."""

    key: str
    path: tuple[str | int, ...]
    is_input: bool


class _Matching:
    """Finds the partners in two lists of nodes. Each step goes by another key, and takes what the earlier ones left."""

    def __init__(self, olds: list[Node], news: list[Node]) -> None:
        self._olds, self._news = olds, news
        #: Each new node's partner. Those in `_in_order` come in the same order on both sides.
        self._partners: dict[Node, Node] = {}
        self._in_order: set[Node] = set()

    def in_order(self, key: Callable[[Node], Hashable]) -> None:
        for olds, news, _ in list(self._gaps()):
            news = [node for node in news if node not in self._partners]
            for at, their_at in _matches(map(key, olds), map(key, news)):
                self._partners[news[their_at]] = olds[at]
                self._in_order.add(news[their_at])

    def anywhere(self, key: Callable[[Node], Hashable]) -> dict[Node, Node]:
        olds = (node for olds, _, _ in self._gaps() for node in olds)
        found = _match_by(olds, (node for node in self._news if node not in self._partners), key)
        self._partners |= found
        return found

    def pairs(self, depth: int, out_of_order: dict[Node, Node], parallel: set[Node]) -> Iterator[Pair]:
        """In the new order, with a dropped node after the one that it followed."""
        for olds, news, last in self._gaps():
            yield from (Pair(node, None, depth) for node in olds)
            for node in news + last:
                is_moved = node in out_of_order and parallel.isdisjoint((node, out_of_order[node]))
                yield Pair(self._partners.get(node), node, depth, is_moved)

    def _gaps(self) -> Iterator[tuple[list[Node], list[Node], list[Node]]]:
        """Before each node that is in order: the old nodes without a partner, and the new ones. Then that node."""
        olds, news, taken = iter(self._olds), list[Node](), set(self._partners.values())
        for node in self._news:
            if node in self._in_order:
                before = takewhile(partial(is_not, self._partners[node]), olds)
                yield [old for old in before if old not in taken], news, [node]
                news = []
            else:
                news.append(node)
        yield [old for old in olds if old not in taken], news, []


def _matches(*sides: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """A common beginning is matched first, even where a longer match lies elsewhere: it says where runs part."""
    numbers: dict[Hashable, int] = {}  # a key that holds a whole conversation is slow to hash again and again
    ours, theirs = ([numbers.setdefault(key, len(numbers)) for key in keys] for keys in sides)
    at = their_at = 0
    while at < len(ours) and their_at < len(theirs):
        one, other = ours[at : at + _WINDOW], theirs[their_at : their_at + _WINDOW]
        same = common_length(one, other)
        found = [(0, 0, same)] if same else SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()
        # Matches far into the window may be wrong, for want of what follows it. The last block only marks its end.
        for skip, their_skip, same in [found[0], *(block for block in found[1:-1] if max(block[:2]) < _WINDOW / 2)]:
            yield from ((at + skip + step, their_at + their_skip + step) for step in range(same))
        at, their_at = at + skip + same, their_at + their_skip + same


def _match_by(olds: Iterable[_Item], news: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[_Item, _Item]:
    """Each new item's old partner. Those with equal keys are taken in order."""
    waiting: defaultdict[Hashable, deque[_Item]] = defaultdict(deque)
    for old in olds:
        waiting[key(old)].append(old)
    return {new: queue.popleft() for new in news if (queue := waiting.get(key(new)))}


def align(old: Run, new: Run) -> Iterator[Pair]:
    """Depth first. Work that ran side by side may begin in any order, so its order is no difference."""
    pending = _pair(old.roots, new.roots, 0)[::-1]
    while pending:
        yield (pair := pending.pop())
        olds, news = (node.children if node else [] for node in (pair.old, pair.new))
        pending += _pair(olds, news, pair.depth + 1)[::-1] if olds or news else ()


def _pair(olds: list[Node], news: list[Node], depth: int) -> list[Pair]:
    named = cache(kind_and_name)
    whole = cache(lambda node: (named(node), _input_of(node)))
    sides = [_waves_of([node for node in side if not isinstance(node.start, FeedbackEvent)]) for side in (olds, news)]
    parallel = {node for waves in sides for wave in waves if len(wave) > 1 for node in wave}
    matching = _Matching(*([node for wave in waves for node in sorted(wave, key=whole)] for waves in sides))
    matching.in_order(whole)
    matching.in_order(named)
    moved = matching.anywhere(named)
    # Another model in the same place is a change, and so is another name for the whole run. Another tool is not.
    is_whole_run = depth == 0 and len(olds) == len(news) == 1
    matching.in_order(lambda node: is_whole_run or named(node)[0] == "llm" or node)
    return list(matching.pairs(depth, moved, parallel))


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
    if type(event) is eventbus.LlmGenerationRequestEvent:
        event = with_lists(event, {"new_parts": ()})  # which may be long, and is no content
    masked, (info, lists) = event.to_tracing_info(), _tracer(masking).split(event)
    if isinstance(reply := info.get("completion"), dict):
        info["completion"] = {key: value for key, value in reply.items() if key not in _NOT_SAID}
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


def changed_content(old: Node, new: Node) -> Iterator[Difference]:
    """What either file masked is no difference."""
    ours, theirs = content_of(old), content_of(new)
    for key in ours:
        if key in theirs and (path := first_difference(ours[key], theirs[key])) is not None:
            yield Difference(key, path, key in _start_of(old)[0])


def first_difference(one: Any, other: Any) -> tuple[str | int, ...] | None:
    """The path to the first place where two JSON values differ, if they do."""
    one, other = (json.loads(value) if isinstance(value, bytes) else value for value in (one, other))
    if MASK in (one, other):
        return None
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        same = common_length(one, other) if isinstance(one, tuple) else 0
        one, other = dict(enumerate(one[same:], same)), dict(enumerate(other[same:], same))
    if not (isinstance(one, dict) and isinstance(other, dict)):
        return None if one == other and isinstance(one, bool) == isinstance(other, bool) else ()
    for key in one | other:
        if key not in one or key not in other:
            return (key,)
        if (path := first_difference(one[key], other[key])) is not None:
            return (key, *path)
    return None


def _arguments_of(node: Node) -> str:
    return json.dumps(_start_of(node)[0].get(ARGUMENTS, MASK), sort_keys=True)


def hides_arguments(run: Run) -> bool:
    """Whether any part of a tool's arguments is masked, redacted or cut, so that a change there would not show."""
    return any(_HIDDEN.search(_arguments_of(node)) for node in run.nodes if node.start and _is_tool(node))


def align_tools(old: Run, new: Run) -> Iterator[Pair]:
    """The tool calls, whichever agents, steps and model calls are around them."""
    (olds, old_parallel), (news, new_parallel) = _tools_of(old), _tools_of(new)
    knows_arguments = all(_arguments_of(node) != json.dumps(MASK) for node in olds + news if node.start)
    facts = cache(lambda node: (kind_and_name(node)[1], knows_arguments and _arguments_of(node), ending_of(node)))
    matching = _Matching(olds, news)
    matching.in_order(facts)
    moved = matching.anywhere(facts)
    matching.anywhere(lambda node: facts(node)[:2])
    matching.anywhere(lambda node: facts(node)[0])
    return matching.pairs(0, moved, old_parallel | new_parallel)


def _is_tool(node: Node) -> bool:
    return kind_of(type(node.subject)) == "tool"


def _tools_of(run: Run) -> tuple[list[Node], set[Node]]:
    """The tool calls, and the nodes whose place among them is a matter of chance, as they were in parallel work."""
    with_tools = run.leading_to(_is_tool)

    def side_by_side(nodes: list[Node]) -> list[Node]:
        waves = _waves_of([node for node in nodes if node in with_tools])
        return [node for wave in waves if len(wave) > 1 for node in wave]

    parallel = set(side_by_side(run.roots))
    for node in run.nodes:
        parallel.update(node.children if node in parallel else side_by_side(node.children))
    return list(filter(_is_tool, run.nodes)), parallel


class Partners(NamedTuple):
    old: Run
    new: Run
    #: Whether only their order says that they belong together, as an input is masked or there is none.
    is_by_order: bool = False


def pair_runs(olds: list[Run], news: list[Run]) -> tuple[list[Partners], list[Run], list[Run]]:
    """Returns the pairs in the new order, then the old and the new runs that have no partner."""
    names, inputs = {run: name_of_run(run) for run in olds + news}, {run: _first_input(run) for run in olds + news}
    pairs: dict[Run, Partners] = {}
    taken: set[Run] = set()

    def match(part: int | None, *sides: list[Run]) -> None:
        # Tags settle which of several like runs belong together, and keep no pair apart.
        for has_tags in (True, False):
            keys = {
                run: (names[run], has_tags and frozenset(run.tags), part is not None and inputs[run][part])
                for run in chain(*sides)
            }
            left_old, left_new = ([run for run in side if run not in taken] for side in sides)
            for new, old in _match_by(left_old, left_new, keys.get).items():
                pairs[new] = Partners(old, new, part is None)
                taken.update((old, new))

    for part in (0, 1):
        match(part, *([run for run in side if inputs[run]] for side in (olds, news)))
    bare_olds, bare_news = ([run for run in side if not inputs[run]] for side in (olds, news))
    for sides in ((bare_olds, bare_news), (bare_olds, news), (olds, bare_news)):
        match(None, *sides)
    only_old, only_new = ([run for run in side if run not in taken] for side in (olds, news))
    return [pairs[run] for run in news if run in pairs], only_old, only_new


def name_of_run(run: Run) -> str:
    """That of its first span, with a web request's route."""
    return " ".join(filter(None, [kind_and_name(run.roots[0])[1], run.facts.route]))


def _first_input(run: Run) -> tuple[Hashable, ...]:
    """The whole of it, and what the user said in it. Empty where the recording has none."""
    for node in run.nodes:
        # The question is redacted, so that a redacted recording pairs with an unmasked one.
        if isinstance(node.start, StartSpanEvent) and (
            question := question_in(node.start.to_tracing_info(masking=REDACTED))
        ):
            return _input_of(node), question
    return ()
