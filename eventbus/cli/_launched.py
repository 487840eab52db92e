"""What `eventbus run` sets going inside the program, and inside each of its Python children.

The command itself stays as the program's parent, the *supervisor*. It keeps the totals and the recording, which
therefore outlast whatever becomes of the program. The guards are in the program, and its children ask them there.
"""

import atexit
import contextlib
import importlib
import json
import multiprocessing.util
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextvars import Context
from pathlib import Path
from typing import Any, NamedTuple

import attrs

import eventbus as bus
from eventbus import EndSpanEvent, Event, EventListener, Listener, StartSpanEvent
from eventbus._core.errors import unreported
from eventbus._core.listener import Subscription, announce_change
from eventbus._core.scope import NO_SCOPE, Block
from eventbus._core.span import OWN_RUN, live_frame
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.patches import Function, Patches, observe, through
from eventbus.cli._options import POLICIES, say
from eventbus.listeners import Budget, Price, Printer
from eventbus.workers import _LOCAL, invite, join

_RUNS = "EVENTBUS_RUN"
_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_boot")
PYTHON = re.compile(r"(python|pypy)[\d.]*t?")
# With any of these options, an interpreter does not import our start-up module.
_ISOLATING = re.compile(r"-[bBdOPqsuv]*[EIS]")
_REFUSALS_IN_A_ROW = 5
# A program that goes on being refused gets each of these in turn, with this much time to end in between.
_ENDING_SIGNALS, _GRACE_SECONDS = ("SIGINT", "SIGINT", "SIGTERM", "SIGKILL"), 2.0


class Settings(NamedTuple):
    """One `eventbus run`, as its processes find it in their environment."""

    supervisor: int
    ticket: str
    #: Private. It has the files "program" (a ticket to the guards), "spent", "ending" and "unheard".
    folder: str
    #: The name, the trace id and the span id of the run's outermost span.
    span: list[str]
    masking: str
    keeps_content: bool
    budget: str | None
    #: By model, the rates of its `Price`.
    prices: dict[str, list[str]]
    prints: bool
    #: As `MODULE:NAME`, and the folders in which those modules may be.
    listeners: list[str]
    import_path: list[str]
    resume: str | None
    rerun: list[str]

    def read(self, name: str) -> str | None:
        try:
            return Path(self.folder, name).read_text(errors="replace")
        except OSError:
            return None

    def write(self, name: str, text: str) -> None:
        """In one step, so that no reader finds half of it."""
        with contextlib.suppress(OSError):  # the run has ended
            (draft := Path(self.folder, f"{name}.new")).write_text(text)
            draft.replace(Path(self.folder, name))

    def event(self, event_class: Any, **fields: Any) -> Any:
        """The start or the end of the run."""
        name, trace_id, span_id = self.span
        span = bus.Span(name, trace_id=trace_id, span_id=span_id)
        component = bus.ConversationalComponent(name)
        return event_class(conversational_component=component, span=span, owns_span=True, **fields)


def runs_here() -> list[Settings]:
    """Outermost first, as one run may be started inside another."""
    return [Settings(**run) for run in json.loads(os.environ.get(_RUNS, "[]"))]


def environment_for(runs: list[Settings], given: Mapping[Any, Any]) -> dict[str, str]:
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    environment.setdefault(_RUNS, json.dumps([run._asdict() for run in runs]))
    paths = environment["PYTHONPATH"].split(os.pathsep) if environment.get("PYTHONPATH") else []
    return environment | {"PYTHONPATH": os.pathsep.join(dict.fromkeys([_BOOT_FOLDER, *paths]))}


class _ProcessBlock(Block):
    """It is around all code in the process: every thread and greenlet, detached work, and a forked child."""

    is_process_wide = True

    def listen(self, listeners: list[Listener]) -> None:
        """Begin afresh. It stays the same object, since the scopes of a forked child have that one."""
        super().__init__(tuple(map(Subscription, listeners)))
        NO_SCOPE.blocks, NO_SCOPE.is_silent = (self,), False
        announce_change()


def start() -> None:
    runs, block = runs_here(), _ProcessBlock(())
    type(_LOCAL).parent_folder = runs[-1].folder
    # Exit handlers run last to first. This one must follow that of multiprocessing, which waits for children.
    programs: list[_Program] = []
    atexit.register(lambda: _end(block, programs))
    atexit.register(vars(multiprocessing.util)["_exit_function"])

    @after_fork
    def listen_as_a_child() -> None:
        programs.clear()
        block.listen([*_reporters(runs), _Root(runs[-1])])

    if runs[-1].supervisor != os.getppid():
        listen_as_a_child()
    else:
        programs.append(program := _or_exit(lambda: _Program(runs[-1])))
        outer, supervisor = _reporters(runs[:-1]), _reporters(runs[-1:])[-1]
        block.listen([*outer, *program.listeners, supervisor, _Root(runs[-1]), *program.last_listeners])
        _or_exit(program.begin)
    _follow_new_interpreters(runs, programs)
    observe()


def _or_exit(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (OSError, ValueError, TypeError, ImportError, bus.RunStopped) as error:
        say(f"error: {error}")
        sys.stderr.flush()
        os._exit(1)


def _end(block: Block, programs: list["_Program"]) -> None:
    block.deliver_last_events()  # a stream that is still open has its bill
    for program in programs:
        _or_exit(program.end)
    for subscription in block.subscriptions:
        if isinstance(subscription.listener, _Reporter):
            subscription.listener.end_job()


class _Program:
    """What only the run's first process has, also after an `exec`: the guards, and the user's own listeners."""

    def __init__(self, run: Settings) -> None:
        self._run, self._stack = run, contextlib.ExitStack()
        self.listeners: list[Listener] = []
        self.last_listeners: list[Listener] = []
        if run.budget:
            names = attrs.fields_dict(Price)
            prices = {model: Price(**dict(zip(names, rates, strict=True))) for model, rates in run.prices.items()}
            budget = Budget(cost=run.budget, prices=prices)
            if spent := run.read("spent"):
                budget(bus.ChargeEvent(name="before exec", cost=spent))
            self.listeners.append(budget)
            self.last_listeners.append(_Interrupter(budget))
        for name in run.listeners:
            self.listeners += _import_listeners(name, run.import_path)
        if run.prints:
            self.listeners.append(Printer(sys.stderr, masking=POLICIES[run.masking]))
        # Children are heard through this block. It is open in a context that runs nothing else.
        self._context = Context()
        children = bus.register_event_listeners([*self.listeners, *self.last_listeners])
        self._context.run(children.__enter__)
        self._stack.callback(self._context.run, children.__exit__)
        self._began = time.monotonic_ns()

    def begin(self) -> None:
        self._context.run(bus.record_event, self._run.event(bus.FlowExecutionStartedEvent))
        if self._run.resume:
            from eventbus.recording import resume

            self._stack.enter_context(resume(self._run.resume, rerun=self._run.rerun))
        self.invite_children()

    def invite_children(self) -> None:
        """This also makes the socket anew, if the program has closed it."""
        self._run.write("program", self._context.run(invite) or "")

    def end(self) -> None:
        """Only the supervisor learns the exit status. It needs to be told of an uncaught exception."""
        fields: dict[str, Any] = {"duration_ns": time.monotonic_ns() - self._began}
        error: Any = getattr(sys, "last_value", None)
        if error:
            is_stop = isinstance(error, bus.RunStopped | KeyboardInterrupt)
            fields.update(outcome="cancelled" if is_stop else "error", exception=error)
            fields.update(stopped_by=getattr(error, "_stopped_by", None))
        end = self._run.event(bus.FlowExecutionFinishedEvent, **fields)
        if end.outcome == "error" and unreported(end.exception, 0):
            bus.record_event(bus.ExceptionRaisedEvent(exception=error, span=end.span))
        self._run.write("ending", json.dumps(end.to_tracing_info()))
        self._context.run(bus.record_event, end)
        self._stack.__exit__(error and type(error), error, None)


def _import_listeners(name: str, folders: list[str]) -> list[Listener]:
    module, _, attribute = name.partition(":")
    path, sys.path[:] = list(sys.path), [*folders, *sys.path]
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise ImportError(f"--listeners {name}: {type(error).__name__}: {error}") from None
    finally:
        sys.path[:] = path
    if not isinstance(found, list | tuple):
        raise TypeError(f"--listeners {name} must be a list of listeners, not {type(found).__name__}")
    return list(found)


class _Root(EventListener):
    """Puts each span that has no parent into the program's run, unless it is a web request's."""

    event_classes = ()

    def __init__(self, run: Settings) -> None:
        self._traceparent: str = run.event(bus.FlowExecutionStartedEvent).span.traceparent

    def outer_traceparent(self) -> str | None:
        return None if live_frame() is OWN_RUN else self._traceparent

    def __call__(self, event: Event) -> None:
        """It hears nothing."""


class _Interrupter(EventListener):
    """Ends a program that takes its budget's refusals for an outage, and would try again for ever."""

    event_classes = (bus.LlmGenerationResponseEvent, bus.ModelCallEndEvent)

    def __init__(self, budget: Budget) -> None:
        self._budget, self._signals = budget, list(_ENDING_SIGNALS)
        self._refusals, self._next_at = 0, 0.0

    def __call__(self, end: Any) -> None:
        # A child's exception does not name its guard.
        guard = getattr(end.exception, "_guard_id", None)
        is_ours = end.stopped_by == "budget:cost" and guard in (id(self._budget), None)
        self._refusals = self._refusals + 1 if end.refused and is_ours else 0
        if self._refusals >= _REFUSALS_IN_A_ROW and self._signals and time.monotonic() >= self._next_at:
            count, self._refusals, self._next_at = self._refusals, 0, time.monotonic() + _GRACE_SECONDS
            name = self._signals.pop(0)
            say(f"the budget has refused {count:,} calls in a row, so the program is interrupted with {name}")
            os.kill(os.getpid(), signal.Signals[name])


def _reporters(runs: list[Settings]) -> list["_Reporter"]:
    """For each run: one to the guards in its program, and one to its supervisor."""

    def of(run: Settings) -> list[_Reporter]:
        transport: Any = type(_LOCAL)(bus.UNMASKED if run.keeps_content else bus.MASKED)
        guards = [_Reporter(lambda: join(run.read("program")))] if run.budget or run.listeners or run.prints else []
        return [*guards, _Reporter(lambda: join(run.ticket, transport))]

    return [reporter for run in runs for reporter in of(run)]


def _passing_on(method: str) -> Any:
    def ask(reporter: "_Reporter", *args: object) -> bool:
        return any(getattr(relay, method)(*args) for relay in reporter._relays)

    return ask


class _Reporter(EventListener):
    """Sends events to another process, as one job for each stretch of time in which a span is open.

    Between two jobs nothing is in transit and no socket is open. So the process may be killed, call `exec` or close
    its descriptors, and nothing is lost.
    """

    raise_if_stopped, _readmit = _passing_on("raise_if_stopped"), _passing_on("_readmit")
    _may_refuse_tools, _judge_tool_call = _passing_on("_may_refuse_tools"), _passing_on("_judge_tool_call")

    def __init__(self, join_home: Callable[[], Any]) -> None:
        self._join_home = join_home
        self._lock = new_lock()
        self._job: Any = None
        self._relays: list[EventListener] = []
        # The ids of the open spans, and a mark for each event that is being sent.
        self._unfinished: set[object] = set()

    @property
    def first_chunk_only(self) -> bool:  # type: ignore[override]
        return all(relay.first_chunk_only for relay in self._relays)

    def __call__(self, event: Event) -> None:
        span_id = event.span.span_id if event.span and getattr(event, "owns_span", False) else None
        sending = object()
        try:
            with self._lock:
                self._unfinished.add(sending)
                if span_id and isinstance(event, StartSpanEvent):
                    self._unfinished.add(span_id)
                relays = self._relays if self._job else self._begin_job()
            for relay in relays:
                relay(event)
        finally:
            with self._lock:
                self._unfinished -= {sending, span_id if isinstance(event, EndSpanEvent) else None}
                if not self._unfinished:
                    self.end_job()

    def _begin_job(self) -> list[EventListener]:
        relays = (job := self._join_home())._relays()
        # The lock does not keep out a finalizer or a greenlet, which may have begun a job meanwhile.
        if self._job:
            job.__exit__()
        else:
            self._job, self._relays = job, relays
        return self._relays

    def end_job(self) -> None:
        """Under the lock, so that home has heard this job out before the next one begins."""
        with self._lock:
            job, self._job, self._relays = self._job, None, []
            if job:
                job.__exit__()


def _follow_new_interpreters(runs: list[Settings], programs: list[_Program]) -> None:
    """Pass the run on to an interpreter that is given an environment of its own, as an MCP server is."""

    def starting(original: Function, /, process: object, args: Any, *rest: Any, **options: Any) -> None:
        for program in programs:
            program.invite_children()
        if _is_reachable_python(args, runs[-1]) and isinstance(given := options.get("env"), Mapping):
            options["env"] = environment_for(runs, given)
        original(process, args, *rest, **options)

    def replacing(original: Function, path: Any, argv: Any, env: Any) -> None:
        original(path, argv, environment_for(runs, env) if _is_reachable_python(argv, runs[-1]) else env)

    patches = Patches()
    patches.wrap(subprocess.Popen, "__init__", through(starting))
    patches.wrap(os, "execve", through(replacing))


def _is_reachable_python(command: object, run: Settings) -> bool:
    """Whether a command starts an interpreter that reads PYTHONPATH. One that will not is noted for the summary."""
    parts = command if isinstance(command, list | tuple) else ()
    words = [os.fsdecode(part) for part in parts if isinstance(part, str | bytes | os.PathLike)]
    if not (words and PYTHON.fullmatch(os.path.basename(words[0]))):
        return False
    for word in words[1:]:
        if not word.startswith("-") or word.startswith(("-c", "-m")):
            break
        if flag := _ISOLATING.match(word):
            with contextlib.suppress(OSError), open(os.path.join(run.folder, "unheard"), "a") as file:
                file.write(f"{words[0]} was started with {flag[0]}\n")
            return False
    return True
