"""Print each recorded run as a tree, with durations, tokens, cost and the root cause of a failure."""

import argparse
import difflib
import io
import os
import queue
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from eventbus import MASK, MASKED, ChargeEvent, EndSpanEvent, Event, MaskingPolicy, StartSpanEvent, is_masked
from eventbus._core.event import catalogue_classes
from eventbus._spend.prices import Prices
from eventbus._support.fork import identity_of
from eventbus._text import CHUNKS, Description, clip, counted, escape
from eventbus.cli import _options as options
from eventbus.cli._filters import Filters, add_files_argument, add_filters, picked_events
from eventbus.cli._options import print_lines, progress, say, styled
from eventbus.listeners import Printer
from eventbus.recording import _summary as summary
from eventbus.recording._files import in_sets, members_of, split_name
from eventbus.recording._outcomes import NEVER_ENDED, UNKNOWN, RunFacts
from eventbus.recording._reading import CHUNK_BYTES, NoEventsError, distinct_paths, name_of, parse_events
from eventbus.recording._recorder import Gate, Judge
from eventbus.recording._tree import Node, Run, build_runs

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
    if not (runs := build_runs(picked_events(args), classes.accepts if args.event else summary.is_notable)):
        return 0
    if args.event and not (runs := [run for run in runs if any(map(classes.accepts, run.events))]):
        raise ValueError(classes.describe_miss())
    text = TreeText(options.POLICIES[args.masking], dict(args.price))
    with progress("writing", len(runs)) as counting:
        # Where the trees go to the terminal, they are the progress.
        for one in runs if sys.stdout.isatty() else counting(runs, lambda _: 1):
            lines = text.lines(one, classes.accepts if args.event else None)
            print_lines(lines if one is runs[0] else ["", *lines])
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
        known = sorted(catalogue_classes)
        close = [
            match
            for name in sorted(self._names.difference(known))
            for match in [one for one in known if name.lower() in one.lower()] or difflib.get_close_matches(name, known)
        ]
        hint = f"; did you mean {' or '.join(close[:4])}?" if close else ""
        return f"no event is of the class {' or '.join(sorted(self._names))}{hint}"


def _new_judge(filters: Filters, trace_id: str | None) -> Judge:
    run = RunFacts(trace_id, live=True)

    def judge(event: Event | None) -> bool:
        if event is not None:
            run.add(event)
        return not isinstance(event, CHUNKS) and filters.accepts(run, is_over=event is None)

    return judge


class _PricingPrinter(Printer):
    def __init__(self, masking: MaskingPolicy, prices: Prices) -> None:
        super().__init__(masking=masking)
        self._prices = prices

    def _facts(self, event: Event, described: Description) -> list[str]:
        is_billed = isinstance(event, EndSpanEvent | ChargeEvent) and summary.is_spending(event)
        cost = summary.cost_in(summary.spend_of(summary.totals_of([event], self._prices))) if is_billed else ""
        return [*described.facts(), *filter(None, [cost])]


def _print_live(classes: _ClassFilter, args: argparse.Namespace) -> None:
    filters, printer = Filters(args), _PricingPrinter(options.POLICIES[args.masking], dict(args.price))
    gate = Gate[Event](lambda trace, _: _new_judge(filters, trace), _FOLLOWED_EVENTS_A_TRACE, _FOLLOWED_TRACES)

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


_MAX_CONTENT = 200
_MAX_MESSAGE = 2000
_MAX_FRAMES = 5
_MAX_INDENT = 20
_MARKS = {"ok": ("✓", "green"), "error": ("✗", "red"), NEVER_ENDED: ("?", "yellow"), UNKNOWN: ("·", "dim")}


class TreeText(NamedTuple):
    masking: MaskingPolicy
    prices: Prices

    def lines(self, run: Run, wanted: Callable[[Event], bool] | None) -> Iterator[str]:
        """With `wanted`, only the nodes that have such an event, and those above them."""
        yield "  ".join(map(styled, summary.heading_of(run), ["bold", "dim", *["cyan"] * len(run.tags)]))
        shown = run.leading_to(lambda node: wanted is None or any(map(wanted, node.events)))
        pending = [(root, "", "") for root in reversed(run.roots) if root in shown]
        while pending:
            node, branch, indent = pending.pop()
            children = [child for child in node.children if child in shown]
            yield styled(branch, "dim") + self._row(node, run)
            yield from (styled(indent + ("│ " if children else "  "), "dim") + text for text in self._content(node))
            indent = indent[: 3 * _MAX_INDENT]
            for child in reversed(children):
                fork, rail = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
                pending.append((child, indent + fork, indent + rail))
        totals = [summary.length_of(run), *summary.usage_of(run, self.prices)]
        yield " · ".join(filter(None, [styled(summary.verdict_of(run), _mark(run.state)[1]), *totals]))
        if run.cause:
            yield from self._cause(run.cause)

    def _row(self, node: Node, run: Run) -> str:
        symbol, style = _mark(node.state)
        if node.state == "ok" and not node.end:
            symbol, style = "▸" if isinstance(node.start, StartSpanEvent) else "·", "dim"
        facts = list(Description(node.subject, MASKED).facts()) if node.subject else []
        if node.state == NEVER_ENDED:
            facts += [NEVER_ENDED, summary.duration_of(node)]
        facts += [summary.cost_in(summary.own_spend(node, self.prices)), summary.remark_on(node, run)]
        parts = [
            f"{styled(symbol, style)} {styled(summary.label_of(node), 'bold')}",
            styled(" · ".join(filter(None, facts)), "dim" if style == "green" else style),
            styled(f"<- {summary.cause_of(node)[0]}", "bold") if node is run.cause else "",
        ]
        return "  ".join(filter(None, parts))

    def _content(self, node: Node) -> Iterable[str]:
        if self.masking is MASKED:
            return ()
        events = [event for event in node.events if event is node.start or hasattr(event, "exception")]
        # A start and its end may say the same.
        return dict.fromkeys(text for one in events for text in Description(one, self.masking).content(_MAX_CONTENT))

    def _cause(self, node: Node) -> Iterator[str]:
        heading, what = summary.cause_of(node)
        yield f"{styled(heading + ':', _mark(node.state)[1])} {what}"
        if not (error := node.exception):
            return
        if error.message and not is_masked(error.message):
            message = self.masking.apply(error.message, "exception.message")
            yield "  (-v shows its message)" if message == MASK else f"  {escape(clip(message, _MAX_MESSAGE))}"
        for frame in reversed(error.frames[-_MAX_FRAMES:] if node.state == "error" else []):
            place = f"at {frame.get('file')}:{frame.get('line')} in {frame.get('function')}"
            yield f"  {styled(escape(clip(place, _MAX_MESSAGE)), 'dim')}"


def _mark(state: str) -> tuple[str, str]:
    return _MARKS.get(state, ("-", "yellow"))


_POLL_SECONDS = 0.1
# A writer that looked at the path just before a rotation still appends one line to the old file.
_LATE_WRITE_SECONDS = 0.5


def follow_all(arguments: list[str]) -> Iterator[Event]:
    """Ends only when every input is a pipe that has closed."""
    starts: dict[str, str] = {}
    for members in in_sets(distinct_paths(arguments)).values():
        is_set = not split_name(members[-1])[1]
        starts |= {members[-1]: members[0]} if is_set else {path: path for path in members}
    arrivals: queue.Queue[Event | Exception | None] = queue.Queue(1000)

    def pump(path: str) -> None:
        try:
            for event in _follow(path, starts[path]):
                arrivals.put(event)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    for path in starts:
        threading.Thread(target=pump, args=[path], daemon=True).start()
    remaining = len(starts)
    while remaining:
        try:
            arrival = arrivals.get(timeout=1)  # without a timeout, Windows holds Ctrl-C back
        except queue.Empty:
            continue
        if isinstance(arrival, Exception):
            raise arrival
        if arrival is None:
            remaining -= 1
        else:
            yield arrival


def _follow(path: str, oldest: str) -> Iterator[Event]:
    """From `oldest`, through each newer file of its rotated set, to whatever is at `path`."""
    # Unbuffered, because a thread that waits inside a buffered read would abort the interpreter's exit.
    file = io.FileIO(sys.stdin.fileno() if path == "-" else oldest, closefd=path != "-")
    is_pipe = path == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    while True:
        with file:
            try:
                yield from parse_events(_growing(file.fileno(), None if is_pipe else path), name_of(path), live=True)
            except NoEventsError:
                if is_pipe:
                    raise
            if is_pipe:
                return
            newer = _open_newer(file.fileno(), path)
        file = newer


def _open_newer(descriptor: int, path: str) -> io.FileIO:
    """The set may have rotated several times since the open file was its newest."""
    ours = identity_of(descriptor)
    while True:
        members = members_of(path)
        names, identities = list(members), list(members.values())
        with suppress(FileNotFoundError):
            if ours in identities:
                newer = names[identities.index(ours) + 1 :]
            else:
                newer = [name for name in names if os.stat(name).st_mtime_ns >= os.fstat(descriptor).st_mtime_ns]
            file = io.FileIO(newer[0] if newer else path)
            if members_of(path) == members:
                if len(newer) > 1 and ours not in identities:
                    say(f"warning: {path} rotates faster than it is read, so events may be missing here")
                return file
            file.close()
            continue
        time.sleep(_POLL_SECONDS)


def _growing(descriptor: int, path: str | None) -> Iterator[bytes]:
    """Ends when a pipe closes, or when the file at `path` is emptied or rotated."""
    while True:
        if path and os.fstat(descriptor).st_size < os.lseek(descriptor, 0, os.SEEK_CUR):
            return
        # Between a rotation's two steps there is no file at the path.
        is_last_pass = path is None or identity_of(path) not in (None, identity_of(descriptor))
        if path and is_last_pass:
            age = time.time() - os.fstat(descriptor).st_mtime
            time.sleep(min(max(_LATE_WRITE_SECONDS - age, 0), _LATE_WRITE_SECONDS))
        while chunk := os.read(descriptor, CHUNK_BYTES):
            yield chunk
        if is_last_pass:
            return
        time.sleep(_POLL_SECONDS)
