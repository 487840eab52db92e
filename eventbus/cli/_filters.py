"""The files on a command line, and the options that pick whole runs from them."""

import argparse
import difflib
import io
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

import eventbus.integrations.asgi  # noqa: F401  (the fields of an event are public only if its class is imported)
from eventbus import Event
from eventbus._core.event import trace_of
from eventbus._text import clip, counted
from eventbus.cli._options import progress, say
from eventbus.recording._files import open_private
from eventbus.recording._outcomes import NEVER_ENDED, STOPPED, RunFacts
from eventbus.recording._reading import Inputs
from eventbus.recording._summary import format_time

_EPOCH = datetime.fromtimestamp(0, UTC)
_UNITS = {
    "seconds": "s sec secs second seconds",
    "minutes": "m min mins minute minutes",
    "hours": "h hr hrs hour hours",
    "days": "d day days",
    "weeks": "w wk week weeks",
}
_SPELLINGS = {spelling: unit for unit, spellings in _UNITS.items() for spelling in spellings.split()}
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-zA-Z]+) ?"
_CLOCK = re.compile(r"(.*?)[ ,T]+(\d\d?:\d\d.*)", re.IGNORECASE)
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_EXAMPLES = "write a date (2026-03-14), a time (2026-03-14T09:30, in UTC unless it has an offset) or an age (24h)"


def parse_moment(text: str) -> int:
    """Nanoseconds since the epoch. A date stands for its start, and a time without an offset is in UTC."""
    words = " ".join(text.split())
    try:
        moment = _from_age(words) or _from_calendar(words)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a date or a time; {_EXAMPLES}") from None


def _from_age(words: str) -> datetime | None:
    age = re.sub(r"(?i) ago$", "", words)
    if not re.fullmatch(f"(?:{_AMOUNT})+", age):
        return None
    amounts = re.findall(_AMOUNT, age)
    if any(unit.lower() not in _SPELLINGS for _, unit in amounts):
        return None
    if any(unit == "M" for _, unit in amounts):
        raise argparse.ArgumentTypeError(f"{words!r} may be minutes or months; write min, or days as in 30d")
    parts = (timedelta(**{_SPELLINGS[unit.lower()]: float(number)}) for number, unit in amounts)
    return datetime.now(UTC) - sum(parts, timedelta())


def _from_calendar(words: str) -> datetime:
    words = re.sub(r" ?(UTC|GMT|Z)$", "", words.upper())
    if words == "NOW":
        return datetime.now(UTC)
    if not words.isdigit() or len(words) == 8:  # other digits would be misread as a date and a time
        with suppress(ValueError):
            return datetime.fromisoformat(words)
    date, clock = match.groups() if (match := _CLOCK.fullmatch(words)) else (words, "00:00")
    if clock.endswith(("AM", "PM")):
        form = "%I:%M:%S%p" if clock.count(":") == 2 else "%I:%M%p"
        clock = f"{datetime.strptime(clock.replace(' ', ''), form):%H:%M:%S}"
    return datetime.fromisoformat(f"{_date(date)}T{'0' * (clock[1] == ':')}{clock.replace(' ', '')}")


def _date(words: str) -> str:
    if words in ("TODAY", "YESTERDAY"):
        return (datetime.now(UTC) - timedelta(days=words == "YESTERDAY")).date().isoformat()
    readings = set()
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            readings.add(datetime.strptime(re.sub(r"[-/., ]+", " ", words), form).date().isoformat())
    if len(readings) > 1:
        raise argparse.ArgumentTypeError(f"{words!r} is ambiguous; write {' or '.join(sorted(readings))}")
    if not readings:
        raise ValueError(words)
    return readings.pop()


_OUTCOMES = {
    "ok": "ok success succeeded",
    "error": "failed error errors errored fail failure",
    STOPPED: "stopped refused",
    "cancelled": "cancelled canceled",
    "interrupted": "interrupted paused",
    NEVER_ENDED: "unfinished neverended",
}
_OUTCOME_WORDS = ", ".join(spellings.split()[0] for spellings in _OUTCOMES.values())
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
        ("--outcome", "WORD", _outcomes, _OUTCOME_WORDS),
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


def _outcomes(text: str) -> set[str]:
    known = {spelling: outcome for outcome, spellings in _OUTCOMES.items() for spelling in spellings.split()}
    try:
        return {known[re.sub(r"[-_\s]", "", word.lower())] for word in text.split(",")}
    except KeyError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an outcome; choose from {_OUTCOME_WORDS}") from None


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


def _names_in(run: RunFacts, kind: str) -> list[str]:
    if kind == "feedback":
        return [name for name, _ in run.feedback]
    return run.models if kind == "model" else run.named(kind)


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

    def learn_names(self, runs: Collection[RunFacts]) -> None:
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

    def accepts(self, run: RunFacts, *, is_over: bool = True) -> bool:
        """A run that is not over is accepted only for what cannot change."""
        is_unfinished = (self._outcomes or self._failures) and run.is_open
        return (
            (run.trace_id is None or self._is_in_time(run.began))
            and all(self._has_names(run, kind, names) for kind, names in self._names.items() if names)
            and (not self._feedback or any(self._has_feedback(run, test) for test in self._feedback))
            and (not self._failures or run.has_failure or bool(is_unfinished and is_over))
            and (not self._outcomes or ((is_over or not is_unfinished) and bool(self._outcomes & run.outcomes)))
        )

    def _is_in_time(self, time: int | None) -> bool:
        if time is None:
            return self._since is None and self._until is None
        return (self._since is None or time >= self._since) and (self._until is None or time < self._until)

    def _has_names(self, run: RunFacts, kind: str, names: list[str]) -> bool:
        own = set(map(self._spelling, _names_in(run, kind)))
        found: dict[str, bool] = {}
        for name in map(self._spelling, names):
            group = name.partition(":")[0] if kind == "tag" else ""
            found[group] = found.get(group) or name in own
        return all(found.values())

    def _has_feedback(self, run: RunFacts, test: _Feedback) -> bool:
        wanted = self._spelling(test.name)
        return any(wanted in ("", self._spelling(name)) and test.accepts(score) for name, score in run.feedback)


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a recording, plain or gzip; - is standard input")


def read_with_progress(inputs: Inputs, work: str = "reading") -> Iterator[Event]:
    with progress(work, inputs.size) as counting:
        yield from inputs.events(counting)


def write_output(path: str, chunks: Iterable[bytes], what: str) -> None:
    if path != "-":
        with io.BufferedWriter(open_private(path, "wb")) as file:
            file.writelines(chunks)
        say(f"wrote {what} to {path}")
    elif hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.writelines(chunks)
    else:  # a notebook's takes only text
        sys.stdout.writelines(map(bytes.decode, chunks))


class Survey(Protocol):
    def survey(self, event: Event) -> None:
        """Hears the first pass."""

    def begin(self, runs: dict[str | None, RunFacts], picked: set[str | None]) -> None:
        """Gets every run, and the trace ids of those that the filters pick, before the second."""


def picked_events(
    args: argparse.Namespace, survey: Survey | None = None, others: Callable[[Event], object] | None = None
) -> Iterator[Event]:
    """Reads the files twice where a filter, or a survey, needs whole runs. `others` hears the events left out."""
    filters, found = Filters(args), False
    twice = filters.needs_runs or survey is not None
    with Inputs(args.files, twice=twice) as inputs:
        inputs.warn_of_older_files()
        picked = _pick_runs(inputs, filters, survey) if twice else None
        if twice and not picked:
            return
        for event in read_with_progress(inputs):
            if filters.accepts_event(event) and (picked is None or trace_of(event) in picked):
                found = True
                yield event
            elif others:
                others(event)
    filters.check_traces(found)


def _pick_runs(inputs: Inputs, filters: Filters, survey: Survey | None) -> set[str | None]:
    runs: dict[str | None, RunFacts] = {}
    for event in filter(filters.accepts_event, read_with_progress(inputs, "finding runs")):
        trace_id = trace_of(event)
        (runs.get(trace_id) or runs.setdefault(trace_id, RunFacts(trace_id))).add(event)
        if survey:
            survey.survey(event)
    filters.check_traces(bool(runs))
    filters.learn_names(runs.values())
    picked = {trace_id for trace_id, run in runs.items() if filters.accepts(run)}
    if survey:
        survey.begin(runs, picked)
    if not picked:
        miss = "no failures in" if filters.is_only_failures else "the filters match none of"
        say(f"{miss} {counted(len(runs), 'run')}")
    return picked
