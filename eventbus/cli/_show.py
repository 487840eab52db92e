"""Print each recorded run as a tree, with durations, tokens, cost and the root cause of a failure."""

import argparse
import difflib
import sys

import eventbus
from eventbus import Event
from eventbus._text.describe import CHUNKS
from eventbus._text.terminal import counted, encodable, wants_color
from eventbus.cli import _options as options
from eventbus.cli._filters import Filters, add_filters
from eventbus.cli._follow import follow_all
from eventbus.cli._inputs import Selection, add_files_argument
from eventbus.cli._status import Progress, say
from eventbus.cli._tree_text import TreeText
from eventbus.listeners import Printer
from eventbus.recording._report.gate import Gate
from eventbus.recording._report.summary import is_notable
from eventbus.recording._report.tally import Tally
from eventbus.recording._report.tree import build_runs

_FOLLOWED_EVENTS_A_TRACE = 10_000
_FOLLOWED_TRACES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--event",
        action="append",
        default=[],
        metavar="CLASS",
        help="only events of this class or a subclass, such as RetryEvent, and the spans around them; repeatable",
    )
    parser.add_argument("-f", "--follow", action="store_true", help="print events as they are written, until Ctrl-C")
    options.add_masking_option(parser, "for content", "masked")
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_const",
        dest="masking",
        const="redacted",
        help="show the content that the file holds: the same as --masking redacted",
    )
    options.add_price_option(parser)
    add_filters(parser)


def run(args: argparse.Namespace) -> int:
    classes = _ClassFilter(args.event)
    if args.follow:
        _print_live(classes, args)
        return 0
    if not (runs := build_runs(Selection(args).events(), classes.accepts if args.event else is_notable)):
        return 0
    if args.event and not (runs := [run for run in runs if any(map(classes.accepts, run.events))]):
        raise ValueError(classes.describe_miss())
    text = TreeText(options.POLICIES[args.masking], dict(args.price), wants_color(sys.stdout))
    # Where the trees go to the terminal, they are the progress.
    with Progress("writing", len(runs), shown=not sys.stdout.isatty()) as progress:
        for number, one in enumerate(runs):
            lines = text.lines(one, classes.accepts if args.event else None)
            print(encodable("\n".join(["", *lines] if number else lines), sys.stdout))
            progress.advance()
    return 0


class _ClassFilter:
    """By name, because the class of a user's event is not imported here."""

    def __init__(self, names: list[str]) -> None:
        self._names = frozenset(names)

    def accepts(self, event: Event) -> bool:
        if not self._names or any(cls.__name__ in self._names for cls in type(event).__mro__):
            return True
        return event.name in self._names or event.to_tracing_info()["event_type"] in self._names

    def describe_miss(self) -> str:
        known = [name for name in eventbus.events.__all__ if name.endswith("Event")]
        close = [
            match
            for name in sorted(self._names.difference(known))
            for match in [one for one in known if name.lower() in one.lower()] or difflib.get_close_matches(name, known)
        ]
        hint = f"; did you mean {' or '.join(close[:4])}?" if close else ""
        return f"no event is of the class {' or '.join(sorted(self._names))}{hint}"


class _LiveJudge:
    def __init__(self, filters: Filters, trace_id: str | None) -> None:
        self._filters = filters
        self._run = Tally(trace_id, live=True)

    def hear(self, event: Event) -> bool:
        self._run.add(event)
        return not isinstance(event, CHUNKS) and self._filters.accepts(self._run, is_over=False)

    def decide(self) -> bool:
        return self._filters.accepts(self._run)


def _print_live(classes: _ClassFilter, args: argparse.Namespace) -> None:
    filters, printer = Filters(args), Printer(masking=options.POLICIES[args.masking])
    gate = Gate[Event](lambda trace, _: _LiveJudge(filters, trace), _FOLLOWED_EVENTS_A_TRACE, _FOLLOWED_TRACES)

    def show(events: list[Event], lost: int) -> None:
        if lost:
            say(f"warning: {counted(lost, 'earlier event')} no longer held; without --follow, all are shown")
        for event in filter(classes.accepts, events):
            printer(event)

    found = False
    for event in filter(filters.accepts_event, follow_all(args.files)):
        found = True
        show(*(gate.offer(event, event, 1) if filters.needs_runs else ([event], 0)))
    show(*gate.finish())
    filters.check_traces(found)
