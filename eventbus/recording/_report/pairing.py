"""Which run of one recording stands for which run of another."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import NamedTuple, TypeVar

from eventbus import REDACTED, StartSpanEvent
from eventbus.recording._report.comparing import input_of
from eventbus.recording._report.page_hint import question_in
from eventbus.recording._report.summary import kind_and_name
from eventbus.recording._report.tally import http_response_in
from eventbus.recording._report.tree import Run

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
    input: str
    question: str


def match_by(olds: Iterable[_Item], news: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[_Item, _Item]:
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
            for new, old in match_by(left(olds, old_has_input), left(news, new_has_input), keys.get).items():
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
            return _Identity(name_of_run(run), frozenset(run.tags), input_of(node), question)
    return _Identity(name_of_run(run), frozenset(run.tags), "", "")
