"""The options that pick whole runs."""

import argparse
import difflib
import operator
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from eventbus import Event
from eventbus._text.terminal import clip
from eventbus.cli._times import parse_moment
from eventbus.recording._report.outcomes import NEVER_ENDED, STOPPED
from eventbus.recording._report.summary import format_time
from eventbus.recording._report.tally import Tally

_OUTCOMES = {
    "ok": "ok success succeeded",
    "error": "failed error errors errored fail failure",
    STOPPED: "stopped refused",
    "cancelled": "cancelled canceled",
    "interrupted": "interrupted paused",
    NEVER_ENDED: "unfinished neverended",
}
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt, "=": operator.eq}
_MAX_HINTS = 5


class _Feedback(NamedTuple):
    name: str
    accepts: Callable[[float | None], bool]


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters", "Each picks whole runs. Repeat one to accept any of its values.")
    when = "a date (its first moment), a time (UTC unless it has an offset), or an age such as 24h"
    group.add_argument("--since", type=parse_moment, metavar="WHEN", help=f"runs that began at or after {when}")
    group.add_argument("--until", type=parse_moment, metavar="WHEN", help="runs that began before that")
    repeatable: list[tuple[str, str, Callable[[str], object], str]] = [
        ("--tag", "TAG", _name, "runs with this tag, such as tenant:acme; tags with different prefixes must all hold"),
        ("--tool", "NAME", _name, "runs that called this tool"),
        ("--model", "NAME", _name, "runs that called this model"),
        ("--outcome", "WORD", _outcomes, _outcome_words()),
        ("--feedback", "NAME[<SCORE]", _feedback, "runs with this feedback, as in helpful or 'helpful<0.5'"),
        ("--trace", "ID", _name, "traces whose id starts so"),
    ]
    for flag, metavar, parse, text in repeatable:
        group.add_argument(flag, action="append", default=[], type=parse, metavar=metavar, help=text)
    group.add_argument(
        "--failures", action="store_true", help="runs with an error, a limit reached, or a span that never ended"
    )


def _name(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty")
    return text


def _outcome_words() -> str:
    return ", ".join(spellings.split()[0] for spellings in _OUTCOMES.values())


def _outcomes(text: str) -> set[str]:
    known = {spelling: outcome for outcome, spellings in _OUTCOMES.items() for spelling in spellings.split()}
    try:
        return {known[re.sub(r"[-_\s]", "", word.lower())] for word in text.split(",")}
    except KeyError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an outcome; choose from {_outcome_words()}") from None


def _feedback(text: str) -> _Feedback:
    name, *test = re.split(r"\s*(<=|>=|<|>|==?)\s*", _name(text), maxsplit=1)
    if not test:
        return _Feedback(name, lambda _: True)
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)\s*", test[1]):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in a number; write it as in 'helpful<0.5'")
    compare, bound = _COMPARISONS[test[0].replace("==", "=")], float(test[1])
    return _Feedback(name, lambda score: score is not None and compare(score, bound))


def _folded(name: str) -> str:
    """Without what people spell in several ways: case, spaces at the edges, and `=` for a tag's colon."""
    return re.sub(r"\s*[:=]\s*", ":", name.strip().casefold())


def resolve(name: str, known: Collection[str], what: str) -> str:
    """The recorded name that the user means. Two tenants may differ by case alone, so an exact match comes first."""
    if name in known:
        return name
    alike = sorted(one for one in known if _folded(one) == _folded(name))
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise ValueError(f"the {what} {name!r} is ambiguous; write {_listed(alike, ' or ')}")
    close = sorted(one for one in known if _folded(name) in _folded(one)) or difflib.get_close_matches(name, known)
    hint = f"did you mean {_listed(close, ' or ')}?" if close else f"there is {_listed(sorted(known), ', ') or 'none'}"
    raise ValueError(f"no run has the {what} {name!r}; {hint}")


def _listed(names: list[str], joint: str) -> str:
    more = f" (and {len(names) - _MAX_HINTS:,} more)" if len(names) > _MAX_HINTS else ""
    return joint.join(repr(clip(name, 60)) for name in names[:_MAX_HINTS]) + more


def _names_in(run: Tally, kind: str) -> list[str]:
    if kind == "feedback":
        return [name for name, _ in run.feedback]
    return run.named(kind) + (run.named("answered") if kind == "model" else [])


class Filters:
    def __init__(self, args: argparse.Namespace) -> None:
        self._since: int | None = args.since
        self._until: int | None = args.until
        if self._since is not None and self._until is not None and self._since >= self._until:
            raise argparse.ArgumentError(
                None,
                f"--since ({format_time(self._since)}) is not before --until ({format_time(self._until)});"
                " a date stands for its first moment, so for one whole day give --until the next",
            )
        self.traces = tuple(prefix.strip().lower() for prefix in args.trace)
        self._names: dict[str, list[str]] = {"tag": args.tag, "tool": args.tool, "model": args.model}
        self._outcomes: set[str] = set().union(*args.outcome)
        self._feedback: list[_Feedback] = args.feedback
        self._failures: bool = args.failures
        self._spelling: Callable[[str], str] = _folded
        has_time = self._since is not None or self._until is not None
        others = has_time or any(self._names.values()) or self._outcomes or self._feedback
        self.is_only_failures = self._failures and not others
        #: Whether one event is too little to go by.
        self.needs_runs = bool(others or self._failures)

    def learn_names(self, runs: Collection[Tally]) -> None:
        """Once every run is known, a name must be one that was recorded, and then matches only itself."""

        def known(kind: str) -> set[str]:
            return {name for run in runs for name in _names_in(run, kind)}

        for kind, names in self._names.items():
            self._names[kind] = [resolve(name, known(kind), kind) for name in names]
        self._feedback = [
            test._replace(name=test.name and resolve(test.name, known("feedback"), "feedback"))
            for test in self._feedback
        ]
        self._spelling = str

    def check_traces(self, found: bool) -> None:
        if self.traces and not found:
            raise ValueError(f"no trace has an id that starts with {' or '.join(self.traces)}")

    def accepts_event(self, event: Event) -> bool:
        """Events outside any span share one run that may last for months, so each goes by its own time."""
        if event.span is None:
            return not self.traces and self._is_in_time(event.timestamp)
        return not self.traces or event.span.trace_id.lower().startswith(self.traces)

    def accepts(self, run: Tally, *, is_over: bool = True) -> bool:
        """A run that is not over is accepted only for what cannot change."""
        is_unfinished = (self._outcomes or self._failures) and run.is_open
        return (
            (run.trace_id is None or self._is_in_time(run.began))
            and all(self._has_names(run, kind, names) for kind, names in self._names.items() if names)
            and (not self._feedback or any(self._has_feedback(run, test) for test in self._feedback))
            and (not self._failures or run.has_failure or bool(is_unfinished and is_over))
            and (not self._outcomes or ((is_over or not is_unfinished) and self._has_outcome(run)))
        )

    def _has_outcome(self, run: Tally) -> bool:
        outcome = run.outcome
        # A stopped run is not "ok", whatever its outermost span says.
        own = {STOPPED, outcome} - {"ok"} if run.stopped_by else {outcome}
        return not self._outcomes.isdisjoint(own)

    def _is_in_time(self, time: int | None) -> bool:
        if time is None:
            return self._since is None and self._until is None
        return (self._since is None or time >= self._since) and (self._until is None or time < self._until)

    def _has_names(self, run: Tally, kind: str, names: list[str]) -> bool:
        own = set(map(self._spelling, _names_in(run, kind)))
        found: dict[str, bool] = {}
        for name in map(self._spelling, names):
            group = name.partition(":")[0] if kind == "tag" else ""
            found[group] = found.get(group) or name in own
        return all(found.values())

    def _has_feedback(self, run: Tally, test: _Feedback) -> bool:
        wanted = self._spelling(test.name)
        return any(wanted in ("", self._spelling(name)) and test.accepts(score) for name, score in run.feedback)
