"""Print each recorded run as a tree, with durations, tokens, cost and the root cause of a failure."""

import argparse
import difflib
import sys
from collections.abc import Iterable

import eventbus
from eventbus import Event
from eventbus._report.failures import FailureFilter
from eventbus._report.summary import is_notable
from eventbus._report.tree import build_runs
from eventbus._text.terminal import counted, encodable, wants_color
from eventbus.cli import _options as options
from eventbus.cli._follow import follow_all
from eventbus.cli._inputs import add_files_argument, read_all
from eventbus.cli._status import say
from eventbus.cli._tree_text import TreeText
from eventbus.listeners import Printer

_FOLLOWED_EVENTS_A_TRACE = 10_000
_FOLLOWED_TRACES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    options.add_trace_option(parser)
    parser.add_argument(
        "--event",
        action="append",
        default=[],
        metavar="CLASS",
        help="only events of this class or a subclass, such as RetryEvent, and the spans around them; repeatable",
    )
    options.add_failures_option(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="print events as they are written, until Ctrl-C")
    parser.add_argument("--masking", choices=options.POLICIES, default="masked", help="for content (default: masked)")
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_const",
        dest="masking",
        const="redacted",
        help="show the content that the file holds: the same as --masking redacted",
    )
    options.add_price_option(parser)


def run(args: argparse.Namespace) -> int:
    events = options.in_traces((follow_all if args.follow else read_all)(args.files), args.trace)
    classes = _ClassFilter(args.event)
    if args.follow:
        _print_live(events, classes, args)
        return 0
    all_runs = build_runs(events, classes.accepts if args.event else is_notable)
    runs = [run for run in all_runs if run.has_failure or not args.failures]
    if not runs:
        say(f"no failures in {counted(len(all_runs), 'run')}")
        return 0
    if args.event and not (runs := [run for run in runs if any(map(classes.accepts, run.events))]):
        raise ValueError(classes.describe_miss())
    text = TreeText(options.POLICIES[args.masking], dict(args.price), wants_color(sys.stdout))
    for number, one in enumerate(runs):
        lines = text.lines(one, classes.accepts if args.event else None)
        print(encodable("\n".join(["", *lines] if number else lines), sys.stdout))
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


def _print_live(events: Iterable[Event], classes: _ClassFilter, args: argparse.Namespace) -> None:
    printer = Printer(masking=options.POLICIES[args.masking])
    failures = FailureFilter[Event](_FOLLOWED_EVENTS_A_TRACE, _FOLLOWED_TRACES)
    for event in events:
        passed, lost = failures.offer(event, event, 1) if args.failures else ([event], 0)
        if lost:
            say(f"warning: {counted(lost, 'earlier event')} no longer held; without --follow, all are shown")
        for one in filter(classes.accepts, passed):
            printer(one)
