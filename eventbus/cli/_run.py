"""Observe, limit and record a Python program that has never heard of eventbus."""

import argparse
import contextlib
import errno
import importlib
import json
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs

import eventbus as bus
from eventbus._spend.prices import as_dollars
from eventbus._text import counted, escape
from eventbus.cli import _options as options
from eventbus.cli._launched import PYTHON, Settings, environment_for, runs_here
from eventbus.listeners import RunStats
from eventbus.recording import Recorder, RecordingError, read_events
from eventbus.recording._explain import Explanation
from eventbus.workers import _LOCAL, invite

_NOTHING_HEARD = (
    "no model call was heard. Check that the program got as far as one, that its replies were not cached, and that "
    "`eventbus doctor` can observe its library. Calls over gRPC or from another language are not heard."
)
_ASKED_TO_END = ("SIGINT", "SIGTERM", "SIGHUP")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or one of the program's own options could be an ambiguous start of ours
    parser.add_argument("--record", metavar="FILE", help="append the events to this file, for show, stats and view")
    parser.add_argument(
        "--budget", type=_parse_dollars, metavar="DOLLARS", help="refuse further calls once this much is spent"
    )
    parser.add_argument("--resume", metavar="FILE", help="take the answers that this file holds, and add the new ones")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--rerun", metavar="TOOL", help="a tool that --resume may run again; repeatable", **repeatable)
    parser.add_argument(
        "--listeners", type=_parse_name, metavar="MODULE:NAME", help="add a list of your own; repeatable", **repeatable
    )
    parser.add_argument("--print", action="store_true", help="print each call as it happens, on standard error")
    parser.add_argument("--view", action="store_true", help="write the page trace.html at the end")
    options.add_masking_option(parser, "what content is recorded, printed and viewed", "masked")
    options.add_price_option(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="a script or a command, and its arguments"
    )


def _parse_dollars(text: str) -> str:
    try:
        return str(as_dollars(text.removeprefix("$"), "the budget"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_name(text: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", text):
        raise argparse.ArgumentTypeError(f"expected MODULE:NAME, as in guards:LISTENERS, not {text!r}")
    return text


def run(args: argparse.Namespace) -> int:
    from eventbus.cli._supervising import end_as, supervise  # the other commands also work where there is no Unix

    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program or program[0].startswith("-"):
        raise argparse.ArgumentError(None, "name a script or a module, as in: eventbus run app.py")
    if args.rerun and not args.resume:
        raise argparse.ArgumentError(None, "--rerun needs --resume")
    if args.resume and args.record and os.path.realpath(args.resume) == os.path.realpath(args.record):
        raise argparse.ArgumentError(None, "--resume records to its file already, so --record needs another")
    if args.record:
        _check_is_recording(args.record)
    command = [sys.executable, "-m", *program] if args.is_module else [*_python_for(program[0]), *program[1:]]
    folder = os.path.dirname(_LOCAL._home().address)
    record = args.record or (args.view and os.path.join(folder, "run.jsonl"))
    summary = _Summary(args, is_recorded=bool(record or args.resume))
    with contextlib.ExitStack() as stack:
        # A file that cannot be written stops the run here, before it spends.
        recorders = [Recorder(record, options.POLICIES[args.masking], prices=dict(args.price))] if record else []
        stack.enter_context(bus.register_event_listeners([summary, *map(stack.enter_context, recorders)]))
        span = bus.Span(os.path.basename(program[0].rstrip(os.sep)))
        settings = summary.settings = Settings(
            supervisor=os.getpid(),
            ticket=invite() or "",
            folder=folder,
            span=[span.name, span.trace_id, span.span_id],
            masking=args.masking,
            keeps_content=bool(record) and args.masking != "masked",
            budget=args.budget,
            prices={model: list(map(str, attrs.astuple(price))) for model, price in args.price},
            prints=args.print,
            listeners=args.listeners,
            import_path=[os.getcwd(), *([] if args.is_module else [os.path.dirname(os.path.abspath(program[0]))])],
            resume=args.resume and os.path.abspath(args.resume),
            rerun=args.rerun,
        )
        inherited = {name: value for name, value in os.environ.items() if name != "EVENTBUS_RUN"}
        bus.record_event(settings.event(bus.FlowExecutionStartedEvent))
        began = time.monotonic_ns()
        status = supervise(command, environment_for([*runs_here(), settings], inherited), folder)
        summary.is_quiet.wait(1)  # for the ends of the spans that a killed program had open
        bus.record_event(_end_of(settings, status, time.monotonic_ns() - began))
    with contextlib.suppress(OSError):  # standard error may have been closed
        if status < 0 or settings.read("program") is not None:  # otherwise it could not start, and has said why
            print("\n".join(summary.lines()), file=sys.stderr, flush=True)
        if args.view and summary.has_heard_anything:
            main = importlib.import_module("eventbus.cli").main
            main(["view", record, "-o", "trace.html", "--masking", args.masking])
    end_as(status)


def _check_is_recording(path: str) -> None:
    """`eventbus run --record app.py app.py` is an easy slip."""
    if os.path.isfile(path) and os.path.getsize(path):
        try:
            with open(path, "rb") as file:
                next(read_events(file), None)
        except RecordingError:
            raise ValueError(f"{path} is no recording, so it was left alone; give --record another name") from None


def _python_for(name: str) -> list[str]:
    """The interpreter and the script. A command on the path names its interpreter in its first two lines."""
    if os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return [sys.executable, name]
    if PYTHON.fullmatch(name) or not (found := shutil.which(name)):
        advice = "" if name.endswith(".py") else "; give a script, a command, or -m and a module, without `python`"
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT) + advice, name)
    with open(found, "rb") as file, contextlib.suppress(ValueError):
        head = os.fsdecode(b" ".join(file.read(4096).splitlines()[:2]))
        # Its options are left out: pipx adds -E, with which no interpreter can be observed.
        for word in shlex.shlex(head[2:] if head.startswith("#!") else "", posix=True, punctuation_chars=True):
            if PYTHON.fullmatch(os.path.basename(word)) and shutil.which(word):
                return [word, found]
    raise ValueError(f"{found} is not a Python script; give the script or the module that it starts")


def _end_of(settings: Settings, status: int, duration_ns: int) -> Any:
    name = next((each.name for each in signal.Signals if each == -status), None)
    fields: dict[str, Any] = {"outcome": "ok" if status == 0 else "cancelled" if name in _ASKED_TO_END else "error"}
    if status and (text := settings.read("ending")):
        ending: Any = bus.from_tracing_info(json.loads(text))
        if ending.exception:
            fields = {"outcome": ending.outcome, "exception": ending.exception, "stopped_by": ending.stopped_by}
    said = f"killed by {name or f'signal {-status}'}" if status < 0 else f"exit status {status}"
    fields.update(execution_status=said, duration_ns=duration_ns)
    return settings.event(bus.FlowExecutionFinishedEvent, **fields)


class _Summary(bus.EventListener):
    """The run's totals, and what they lack."""

    first_chunk_only = True
    settings: Settings

    def __init__(self, args: argparse.Namespace, *, is_recorded: bool) -> None:
        self._args, self._lock = args, threading.RLock()
        self._stats = RunStats(prices=dict(args.price))
        self._explanation = Explanation(dict(args.price)) if is_recorded else None
        self._dropped: Counter[str] = Counter()
        self._open_spans, self._has_heard_a_call, self._ending = 0, False, ""
        #: Set while the run's own span is the only one that is open.
        self.is_quiet = threading.Event()
        bus.events_dropped.connect(self._note_dropped)

    def _note_dropped(self, listener: object, *, count: int, reason: str) -> None:
        self._dropped[reason] += count

    def __call__(self, event: Any) -> None:
        with self._lock:
            self._stats(event)
            if self._explanation:
                self._explanation.add(event)
            self._has_heard_a_call = self._has_heard_a_call or bus.paid_call(event) is not None
            is_end = isinstance(event, bus.EndSpanEvent)
            if self._args.budget and (is_end or isinstance(event, bus.ChargeEvent)) and self._stats.cost:
                self.settings.write("spent", str(self._stats.cost))  # for the program's next budget, after an `exec`
            if getattr(event, "owns_span", False):
                self._open_spans += -1 if is_end else 1
                self.is_quiet.set() if self._open_spans <= 1 else self.is_quiet.clear()
            if is_end and event.span and event.span.span_id == self.settings.span[2] and event.outcome != "ok":
                cause = f" ({event.exception.type_name})" if event.exception else ""
                self._ending = f"the program ended: {event.execution_status}{cause}"

    @property
    def has_heard_anything(self) -> bool:
        stats = self._stats
        return bool(self._has_heard_a_call or stats.tool_calls.total or stats.jobs_lost or stats.charges)

    def lines(self) -> Iterator[str]:
        if self.has_heard_anything:
            yield "eventbus: totals"
            yield from (f"  {line}" for line in str(self._stats).splitlines())
        yield from (f"eventbus: {escape(remark)}" for remark in self._remarks())
        yield from (f"eventbus: {line}" for line in (self._explanation.sentences() if self._explanation else ()))

    def _remarks(self) -> Iterator[str]:
        stats, budget = self._stats, self._args.budget
        if not self._has_heard_a_call:
            yield _NOTHING_HEARD
        if self._ending:
            yield self._ending
        if budget and stats.cost is not None and stats.cost >= as_dollars(budget, "the budget"):
            yield f"the budget of ${budget} was reached"
        if stats.calls_missing_price > stats.calls_missing_usage:
            rows = stats.by_model.items()
            models = ", ".join(name for name, row in rows if row.calls_missing_price > row.calls_missing_usage)
            lacking = "the cost and the budget lack" if budget else "the cost lacks"
            yield f"{lacking} {models or 'some calls'}: use --price MODEL=IN,OUT, and see `eventbus doctor`"
        for reason, count in Counter((self.settings.read("unheard") or "").splitlines()).items():
            yield f"{counted(count, 'child interpreter')} went unheard and unguarded: {reason}"
        for reason, count in self._dropped.copy().items():
            yield f"{counted(count, 'event')} lost: {reason}"
        if self._args.record and self.has_heard_anything:
            yield f"recorded in {os.path.abspath(self._args.record)}"
