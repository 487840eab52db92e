"""Going on with a run from its own recording, so that nothing is paid for twice and no tool runs twice.

Beside the run's events, the file has *notes*: `CustomEvent`s named "resume". A note on a request has its digest and the
provider's reply, because a model span that a framework or the program opened holds only their account of both. A note
on a tool says what its events do not: how to raise its error again, or why it cannot be stood in for.
"""

import contextlib
import copy
import hashlib
import io
import itertools
import json
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

import eventbus
from eventbus import CustomEvent, Event, LlmCompletion, Prompt, RunStopped, Span, get_current_span
from eventbus._core.delivery import is_refused_already
from eventbus._core.flat import qualified_name
from eventbus._formats.reply import Reply
from eventbus._formats.routes import Route
from eventbus._records.masking.exceptions import traceback_text, type_name
from eventbus._records.masking.values import MASK, exception_text
from eventbus._records.unflatten import from_nested
from eventbus._support.fork import WeakBag, after_fork
from eventbus._support.log import Once, warn
from eventbus._support.patches import observe
from eventbus._wire.answers import Answer, answerers_here, written
from eventbus.recording._lines import RecordingError
from eventbus.recording._matching import WHOLE, Pool, RecordedTool, Replayer, span_id_of, wording_of
from eventbus.recording._reading import read_events
from eventbus.recording._recorder import Recorder

# A redacting policy hides whatever has "token" in its name. So a redacted copy of the file loses the mark that is on
# the first line, and the digests.
_MARK, _DIGEST = {"resume_token": "whole"}, "request_token"
# A request's fields that hold its messages, which are compared by their wording, and those that change no reply.
_NOT_SETTINGS = frozenset(
    "messages input contents system instructions systemInstruction system_instruction stream stream_options "
    "user metadata safety_identifier prompt_cache_key labels requestMetadata".split()
)
# A request with one of these asks for more than a recorded reply holds.
_NOT_REPLAYED = ("logprobs", "top_logprobs", "audio")
_NO_SPAN = "is a plain function, so nothing can stand in for it. Put @eventbus.traced(kind='tool') on it"
_NEVER_ENDED = "began and never finished, so it may have done its work"


class ResumeError(RunStopped):
    """A file cannot be resumed or written, or going on would run a tool twice."""


class _ResumedTool(RecordedTool, ResumeError):  # noqa: N818
    _stopped_by = "ResumeError"


@attrs.define
class _ToolCall:
    """A call that the file holds."""

    start: Any
    result: object = None
    #: As `_error_data` gives it.
    error: dict[str, Any] | None = None
    #: Why it cannot be stood in for.
    problem: str | None = _NEVER_ENDED


class _Job(Replayer):
    """One attempt at a job. It hears every event of its block, and writes them to the file."""

    first_chunk_only = True

    def __init__(self, file: io.FileIO, recorder: Recorder, rerun: frozenset[str]) -> None:
        super().__init__()
        self._file, self._recorder, self._rerun = file, recorder, rerun
        self._is_marked = os.fstat(file.fileno()).st_size > 0
        self._replies, self._tools = Pool[CustomEvent](), Pool[_ToolCall]()
        #: The requests of earlier attempts, answered or not, by digest and stamps.
        self._sent: set[tuple[str, tuple[str, ...]]] = set()
        self._parents: dict[str | None, str | None] = {}
        #: The tools that had no span in an earlier attempt, and those that have none in this one.
        self._were_plain: set[str] = set()
        self._are_plain: set[str] = set()
        #: For each request under way, its answer, or else the note that its reply will complete.
        self._requests = weakref.WeakKeyDictionary[Reply, Answer | CustomEvent]()
        #: The recorded call that each live tool span has been given, and the spans of those calls.
        self._given: dict[str | None, _ToolCall] = {}
        self._stood_in_for: set[str | None] = set()
        #: The spans of the tools that raised, by their errors' text, and of those after which nothing else began.
        self._raised: dict[str, str | None] = {}
        self._raised_last: list[str | None] = []
        self._is_first_warning = Once()

    # Reading earlier attempts

    def load(self, events: Iterable[Event]) -> None:
        calls: dict[str | None, _ToolCall] = {}
        notes = []
        for event in events:
            if event.span:
                self._parents.setdefault(event.span.span_id, event.span.parent_span_id)
            if isinstance(event, CustomEvent) and event.name == "resume" and isinstance(event.data, dict):
                notes.append(event)
            elif isinstance(event, eventbus.ToolExecutionStartEvent) and event.owns_span and not event.inferred:
                calls[span_id_of(event)] = _ToolCall(event)
            elif isinstance(event, eventbus.ToolExecutionResultEvent) and event.inferred:
                self._were_plain.add(event.tool.name)
            elif isinstance(event, eventbus.ToolExecutionResultEvent) and event.owns_span:
                call = calls.pop(span_id_of(event), None)
                if call and not event.refused:
                    calls[span_id_of(event)] = _ToolCall(call.start, event.tool_result.content, problem=None)
                elif not event.refused:
                    raise ResumeError(f"{self._file.name} is damaged: a call of {event.tool.name!r} has lost its start")
        for note in notes:
            self._load_note(note, calls)
        for call in sorted(calls.values(), key=lambda call: call.start.timestamp):
            self._hold_tool(call)

    def _load_note(self, note: Any, calls: dict[str | None, _ToolCall]) -> None:
        data = note.data
        if _DIGEST in data:
            self._sent.add((data[_DIGEST], stamps := tuple(data["stamps"])))
            if "reply" in data:
                self._replies.add(data[_DIGEST], (stamps, _agent_at(note.span)), note)
        elif "plain_tool" in data:
            self._were_plain.add(data["plain_tool"])
        elif "run_again_as" in data:
            calls.pop(data["tool_span"], None)
            self._parents[data["tool_span"]] = data["run_again_as"]
        elif call := calls.get(data.get("tool_span")):
            call.error, call.problem = data.get("error"), data.get("problem") or call.problem

    def _hold_tool(self, call: _ToolCall) -> None:
        self._tools.add(wording_of(call.start.tool_request).lines, _traits_of(call.start), call)

    def _is_wanted(self, recorded: Event) -> bool:
        """False for a call that was made inside a tool which has been stood in for."""
        span_id = span_id_of(recorded)
        for _ in self._parents:  # ids that were made by hand can form a loop
            if span_id is None or span_id in self._stood_in_for:
                break
            span_id = self._parents.get(span_id)
        return span_id not in self._stood_in_for

    # Writing

    def __call__(self, event: Any) -> None:
        if isinstance(event, eventbus.ToolExecutionStartEvent) and not event.inferred:
            return self._start_tool(event)
        if isinstance(event, eventbus.ToolExecutionResultEvent) and event.owns_span and not event.inferred:
            return self._end_tool(event)
        self._write(event)
        if self.failure and event._refusable and eventbus.paid_call(event):
            raise self.failure

    def _write(self, event: Event) -> None:
        with self._lock:
            if not self._is_marked:
                self._is_marked, event = True, copy.copy(event)
                vars(event)["_recorded"] = vars(event).get("_recorded", {}) | _MARK
            self._recorder(event)

    def _note(self, **data: object) -> None:
        self._write(CustomEvent(name="resume", data=data))

    def stop_for_loss(self, recorder: object, *, reason: object, **details: object) -> None:
        self.fail(ResumeError(f"the run was stopped, as {self._file.name} could not be written: {reason}"))

    def _go_on(self) -> None:
        """Call this before any work begins."""
        if self.failure:
            raise self.failure
        self._raised_last = []

    # Model requests

    def holds(self, route: Route, prompt: Prompt | None) -> bool:
        return isinstance(self._look_up(route, prompt, get_current_span()), Answer)

    def answer(self, route: Route, prompt: Prompt | None, span: Span | None) -> Answer | None:
        found = self._look_up(route, prompt, span)
        if isinstance(found, CustomEvent):
            found = self._requests[route.reply] = attrs.evolve(found, span=span or found.span)
            if found.data["stamps"]:  # so that it never takes the answer of one that differs only in those
                self._write(found)
        self._go_on()
        return found if isinstance(found, Answer) else None

    def _look_up(self, route: Route, prompt: Prompt | None, span: Span | None) -> Answer | CustomEvent | None:
        if prompt is None or not prompt.messages or any(map(route.body.get, _NOT_REPLAYED)):
            return None
        if route.reply not in self._requests:
            digest, stamps = _digest_of(route, prompt)
            must_be_exact = (digest, stamps) in self._sent

            def fits(note: Any) -> bool:
                return self._is_wanted(note) and (tuple(note.data["stamps"]) == stamps or not must_be_exact)

            with self._lock:
                note: Any = self._replies.take(digest, (stamps, _agent_at(span)), fits)
            found: Answer | CustomEvent = CustomEvent(name="resume", data={_DIGEST: digest, "stamps": stamps})
            with contextlib.suppress(NotImplementedError):  # its format has no writer, so it is sent again
                if note:
                    found = written(route, from_nested(LlmCompletion, note.data["reply"]))._replace(is_replay=True)
            self._requests[route.reply] = found
        return self._requests[route.reply]

    def hear_reply(self, form: Reply, reply: LlmCompletion) -> None:
        if isinstance(note := self._requests.pop(form, None), CustomEvent):
            self._write(CustomEvent(name="resume", data=note.data | {"reply": reply}, span=note.span))

    # Tools

    def _judge_tool_call(self, start: Any, is_forced: bool) -> None:
        """A reply asks for a plain function. One that the request forced may only be the shape of its output."""
        name = start.tool.name
        if name in self._were_plain and name not in self._rerun:
            raise self._stop_at(name, _NO_SPAN)
        if not is_forced and name not in self._are_plain:
            self._are_plain.add(name)
            self._note(plain_tool=name)
            self._warn_of(name, _NO_SPAN)
        self._commit()

    def _start_tool(self, start: Any) -> None:
        is_innermost = next((each for each in answerers_here() if isinstance(each, _Job)), self) is self
        try:
            if is_innermost and not is_refused_already():
                self._go_on()
                self._stand_in(start) if start.owns_span else self._judge_tool_call(start, is_forced=False)
        finally:
            if span_id_of(start) not in self._given:
                self._write(start)
        self._commit()

    def _stand_in(self, start: Any) -> None:
        """Raises the recorded outcome, or the stop. It returns if the tool is to run."""
        name, lines = start.tool.name, wording_of(start.tool_request).lines
        with self._lock:
            call = self._tools.take(lines, _traits_of(start), lambda call: self._is_wanted(call.start))
        if call is None:
            if name in self._were_plain and name not in self._rerun:
                raise self._stop_at(name, "was a plain function when it ran before, so its results are not known")
            return
        error = call.error and _error_from(call.error)
        problem = call.problem or (name in self._are_plain and _NO_SPAN)
        if problem or (call.error and not error):
            if name not in self._rerun:
                raise self._stop_at(name, problem or "raised an error whose class this program has not defined")
            return self._note(tool_span=span_id_of(call.start), run_again_as=span_id_of(start))
        message = _stop_message(name, "has a caller that cannot take a recorded result, as a generator cannot")
        answer = self._stand_ins[span_id_of(start)] = _ResumedTool(message, call.result, error or None)
        self._given[span_id_of(start)] = call
        self._stood_in_for.add(span_id_of(call.start))
        raise answer

    def _commit(self) -> None:
        """A tool is about to run, which the file must show even after a power cut."""
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            self.stop_for_loss(self, reason=error.strerror)
        if self.failure:
            raise self.failure

    def _end_tool(self, end: Any) -> None:
        span_id, name = span_id_of(end), end.tool.name
        if call := self._given.get(span_id):  # it did not run, so the file gets none of its events
            if end.refused:  # a guard overruled the recorded outcome
                del self._stand_ins[span_id]
                self._stood_in_for.discard(span_id_of(call.start))
                with self._lock:
                    self._hold_tool(call)
            span_id = span_id_of(call.start)
        else:
            if not end.refused and (note := _note_on(end)):
                self._note(tool_span=span_id, **note)
                if end.outcome in ("ok", "error") and "problem" in note:
                    self._warn_of(name, note["problem"])
            self._write(end)
        if end.exception and end.outcome == "error":
            self._raised[f"{type_name(end.exception)}: {exception_text(end.exception)}\n"] = span_id
            self._raised_last.append(span_id)

    def _stop_at(self, name: str, problem: str) -> RunStopped:
        return self.fail(ResumeError(_stop_message(name, problem)))

    def _warn_of(self, name: str, problem: str) -> None:
        if name not in self._rerun and self._is_first_warning(name):
            warn("A resumed run will stop at the tool %r, unless rerun= names it. It %s.", name, problem)

    def finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Note the tools whose recorded outcome would only end the next attempt as it ended this one."""
        text = traceback_text(error) if error else ""
        fatal = {span_id for line, span_id in self._raised.items() if line in text}
        for span_id in fatal.union(() if self.failure else self._raised_last):
            self._note(tool_span=span_id, problem="raised the error that ended the run, and may have done some work")
        for span_id, answer in self._stand_ins.items():
            if not answer.was_given:
                problem = "has a caller that cannot take a recorded result"
                self._note(tool_span=span_id_of(self._given[span_id].start), problem=problem)


def _stop_message(name: str, problem: str) -> str:
    return (
        f"the run was stopped before the tool {name!r} could run a second time. It {problem}. "
        f"If it is safe to run again, resume with rerun=[{name!r}]."
    )


def _digest_of(route: Route, prompt: Prompt) -> tuple[str, tuple[str, ...]]:
    """Also gives the stamps, which the digest leaves out."""
    lines, stamps, media = wording_of(prompt)
    settings = {name: value for name, value in route.body.items() if name not in _NOT_SETTINGS}
    rest = json.dumps([route.model.model_id, route.model.provider, settings, media], sort_keys=True)
    text = "\0".join(itertools.chain([rest], *lines))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest(), stamps


def _agent_at(span: Span | None) -> tuple[str, ...]:
    return span.agent_path if span else ()


def _traits_of(start: Any) -> tuple[Any, ...]:
    return _agent_at(start.span), start.tool_request.tool_request_id


def _note_on(end: Any) -> dict[str, Any] | None:
    """What a later attempt must know of a tool's end."""
    result, error = end.tool_result.content, end.exception
    if end.outcome not in ("ok", "error"):
        return {"problem": _NEVER_ENDED}
    if error is None:
        problem = f"returned a {type(result).__name__} that is not plain JSON data, and would come back changed"
        return None if _survives(result) else {"problem": problem}
    with contextlib.suppress(Exception):
        if _survives(data := _error_data(error)) and repr(_error_from(data)) == repr(error):
            return {"error": data}
    return {"problem": f"raised a {type_name(error)} that holds more than JSON data, and would come back changed"}


def _survives(value: object) -> bool:
    """Whether a recording gives it back as it is. `==` would take an enum for its value."""
    try:
        return repr(WHOLE.apply(value)) == repr(value)
    except Exception:
        return False


def _error_data(error: BaseException) -> dict[str, Any]:
    fields = {name: value for name, value in vars(error).items() if not name.startswith("_eventbus")}
    arguments = _built_in_base(type(error)).__reduce__(error)[1]
    return {"class": qualified_name(type(error)), "arguments": list(arguments), "fields": fields}


def _error_from(data: dict[str, Any]) -> Exception | None:
    """Of a class that the program has defined. Nothing is imported, and no constructor of the program's runs."""
    classes: list[type] = [Exception]
    for kind in classes:
        if qualified_name(kind) == data["class"]:
            base = _built_in_base(kind)
            error: Exception = base.__new__(kind, *data["arguments"])
            base.__init__(error, *data["arguments"])
            vars(error).update(data["fields"])
            return error
        classes += type.__subclasses__(kind)[::-1]
    return None


def _built_in_base(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


_locked_files: WeakBag[io.FileIO] = WeakBag()


@after_fork
def _leave_locks_to_the_parent() -> None:
    """A pool's worker may outlive a parent that was killed, and would keep the next attempt out."""
    for file in _locked_files.members():
        file.close()


def _lock(file: io.FileIO) -> None:
    """Until the file is closed, or the process dies."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(2**31 - 2)  # a locked byte can be neither read nor written, so it is one far out
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        raise ResumeError(f"{file.name} is being resumed already, by another process or another block") from None
    _locked_files.add(file)


def _check_is_ours(path: str) -> None:
    with open(path, "rb") as file:
        first_line, more = file.readline(2**27), file.read(2**24)
    if json.dumps(_MARK, separators=(",", ":"))[1:-1].encode() in first_line:
        return
    try:
        next(read_events(path))
    except RecordingError as error:
        raise ResumeError(f"{path} cannot be resumed, as it is no recording. {error}") from None
    signs = {MASK: "is masked", "[REDACTED:": "is redacted"}
    cause = next((cause for sign, cause in signs.items() if sign.encode() in first_line + more), "may lack calls")
    raise ResumeError(f"{path} cannot be resumed: resume did not write it, and it {cause}. Give resume a new file.")


@contextlib.contextmanager
def resume(path: str | os.PathLike[str], *, rerun: Iterable[str] = ()) -> Iterator[None]:
    """A block that records to `path`, unmasked, and first gets the answers and tool results that the file holds.

    A tool that may have run, and cannot be stood in for, raises `ResumeError` unless `rerun` names it.
    """
    names = list(rerun) if isinstance(rerun, Iterable) and not isinstance(rerun, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("rerun is a list of tools' names, such as ['search']")
    if os.path.exists(path := os.fsdecode(path)) and not os.path.isfile(path):
        raise ResumeError(f"{path} cannot be resumed, as it is not a regular file")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(io.FileIO(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)))
        _lock(file)
        if has_events := os.path.getsize(path) > 0:
            _check_is_ours(path)
        recorder = stack.enter_context(Recorder(path, WHOLE, chunks="first"))
        job = _Job(file, recorder, frozenset(names))
        job.load(read_events(os.path.abspath(path)) if has_events else ())
        stack.enter_context(eventbus.events_dropped.connected_to(job.stop_for_loss, sender=recorder))
        stack.enter_context(observe())
        stack.enter_context(job.block())
        stack.push(job.finish)
        yield
