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
from eventbus import CustomEvent, Event, LlmCompletion, Message, Prompt, RunStopped, Span, get_current_span
from eventbus._core.event import span_id_of
from eventbus._core.flat import qualified_name
from eventbus._formats.reply import Reply
from eventbus._formats.routes import Route
from eventbus._records.flatten import from_nested
from eventbus._records.masking.exceptions import traceback_text, type_name
from eventbus._records.masking.policy import MASK, exception_text
from eventbus._support.fork import WeakBag, after_fork
from eventbus._support.log import Once, warn
from eventbus._support.patches import observe
from eventbus._wire.answers import Answer, written
from eventbus.events import ToolExecutionResultEvent, ToolExecutionStartEvent
from eventbus.recording import _matching
from eventbus.recording._lines import RecordingError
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
_NOT_TAKEN = "has a caller that cannot take a recorded result, such as a generator, a tool_span or another process"
_NEVER_ENDED = "began and never finished, so it may have done its work"


class ResumeError(RunStopped):
    """A file cannot be resumed or written, or going on would run a tool twice."""


class _ResumedTool(_matching.RecordedTool, ResumeError):  # noqa: N818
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


class _History:
    """What earlier attempts have left in the file. Each reply and each tool call is taken once."""

    def __init__(self, events: Iterable[Any]) -> None:
        self._replies, self._tools = _matching.Pool[Any](), _matching.Pool[_ToolCall]()
        #: The requests that were sent, answered or not, by digest and stamps.
        self._sent: set[tuple[str, tuple[str, ...]]] = set()
        self._parents: dict[str | None, str | None] = {}
        #: The names of the tools that had no span.
        self.plain_tools: set[str] = set()
        #: The spans of the calls that have been stood in for. Whatever ran inside those is used up with them.
        self.used_up: set[str | None] = set()
        calls: dict[str | None, _ToolCall] = {}
        notes = []
        for event in events:
            if span_id := span_id_of(event):
                self._parents.setdefault(span_id, event.span.parent_span_id)
            if isinstance(event, CustomEvent) and event.name == "resume" and isinstance(event.data, dict):
                notes.append(event)
            elif _is_real(event, ToolExecutionStartEvent):
                calls[span_id] = _ToolCall(event)
            elif isinstance(event, ToolExecutionResultEvent) and event.owns_span:
                if event.refused:
                    calls.pop(span_id, None)
                elif event.inferred:
                    self.plain_tools.add(event.tool.name)
                elif span_id in calls:
                    calls[span_id].result, calls[span_id].problem = event.tool_result.content, None
                else:
                    raise ResumeError(f"the file is damaged: a call of the tool {event.tool.name!r} has lost its start")
        for note in notes:
            self._read_note(note, note.data, calls)
        for call in calls.values():
            self.keep(call)

    def _read_note(self, note: Event, data: dict[str, Any], calls: dict[str | None, _ToolCall]) -> None:
        if _DIGEST in data:
            self._sent.add((data[_DIGEST], stamps := tuple(data["stamps"])))
            if "reply" in data:
                self._replies.add(data[_DIGEST], (stamps, _matching.agent_at(note.span)), note)
        elif "plain_tool" in data:
            self.plain_tools.add(data["plain_tool"])
        elif "run_again_as" in data:
            if data["run_again_as"] in calls:  # unless a guard refused that
                calls.pop(data["tool_span"], None)
                self._parents[data["tool_span"]] = data["run_again_as"]
        elif call := calls.get(data.get("tool_span")):
            call.error, call.problem = data.get("error"), data.get("problem") or call.problem

    def keep(self, call: _ToolCall) -> None:
        self._tools.add(*_key_and_traits(call.start), call)

    def take_tool(self, start: Event) -> _ToolCall | None:
        return self._tools.take(*_key_and_traits(start), lambda call: self._is_left(call.start))

    def take_reply(self, digest: str, stamps: tuple[str, ...], span: Span | None) -> LlmCompletion | None:
        """A request that was sent before with these very stamps takes no answer that has others."""

        def fits(note: Any) -> bool:
            return self._is_left(note) and (tuple(note.data["stamps"]) == stamps or (digest, stamps) not in self._sent)

        note = self._replies.take(digest, (stamps, _matching.agent_at(span)), fits)
        return from_nested(LlmCompletion, note.data["reply"]) if note else None

    def _is_left(self, recorded: Event) -> bool:
        span_id = span_id_of(recorded)
        for _ in self._parents:  # ids that were made by hand can form a loop
            if span_id is None or span_id in self.used_up:
                break
            span_id = self._parents.get(span_id)
        return span_id not in self.used_up


class _Attempt(_matching.Replayer):
    """Hears every event of its block, and writes them to the file, but for those of the tools that it stands in for."""

    first_chunk_only = True

    def __init__(self, history: _History, file: io.FileIO, recorder: Recorder, rerun: frozenset[str]) -> None:
        super().__init__()
        self._history, self._file, self._recorder, self._rerun = history, file, recorder, rerun
        self._is_marked = os.fstat(file.fileno()).st_size > 0
        #: For each request under way, its answer, or else the note that its reply will complete.
        self._requests = weakref.WeakKeyDictionary[Reply, Answer | CustomEvent]()
        #: By the ids of this attempt's tool spans, the recorded calls that they were given.
        self._given: dict[str | None, _ToolCall] = {}
        self._plain_tools: set[str] = set()
        #: The spans of the tools that raised, by their errors' text, and of those after which nothing else began.
        self._raised: dict[str, str | None] = {}
        self._raised_last: list[str | None] = []
        self._is_first_warning = Once()

    def __call__(self, event: Any) -> None:
        if isinstance(event, ToolExecutionStartEvent) and not event.inferred:
            return self._start_tool(event)
        if _is_real(event, ToolExecutionResultEvent):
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

    def holds(self, route: Route, prompt: Prompt | None) -> bool:
        return isinstance(self._look_up(route, prompt, get_current_span()), Answer)

    def answer(self, route: Route, prompt: Prompt | None, span: Span | None) -> Answer | None:
        found = self._look_up(route, prompt, span)
        if isinstance(found, CustomEvent):
            found = self._requests[route.reply] = CustomEvent(name="resume", data=found.data, span=span)
            if found.data["stamps"]:
                self._write(found)
        self._go_on()
        return found if isinstance(found, Answer) else None

    def _look_up(self, route: Route, prompt: Prompt | None, span: Span | None) -> Answer | CustomEvent | None:
        if prompt is None or not prompt.messages or any(map(route.body.get, _NOT_REPLAYED)):
            return None
        if route.reply not in self._requests:
            digest, stamps = _digest_of(route, prompt)
            with self._lock:
                reply = self._history.take_reply(digest, stamps, span)
            answer = None
            with contextlib.suppress(NotImplementedError):  # its format has no writer, so it is sent again
                answer = reply and written(route, reply)._replace(is_replay=True)
            self._requests[route.reply] = answer or CustomEvent(data={_DIGEST: digest, "stamps": stamps})
        return self._requests[route.reply]

    def hear_reply(self, form: Reply, reply: LlmCompletion) -> None:
        if isinstance(note := self._requests.pop(form, None), CustomEvent):
            self._write(CustomEvent(name="resume", data=note.data | {"reply": reply}, span=note.span))

    def _judge_tool_call(self, start: Any, is_forced: bool) -> None:
        """A reply asks for a plain function. One that the request forced may only be the shape of its output."""
        name = start.tool.name
        if name in self._history.plain_tools:
            self._stop_unless_safe(name, _NO_SPAN)
        if not is_forced and name not in self._plain_tools:
            self._plain_tools.add(name)
            self._note(plain_tool=name)
            self._warn_of(name, _NO_SPAN)
            self._commit()

    def _start_tool(self, start: Any) -> None:
        try:
            if self._decides_on_tool():
                self._go_on()
                self._stand_in(start) if start.owns_span else self._judge_tool_call(start, is_forced=False)
        finally:
            if not (start.owns_span and span_id_of(start) in self._given):
                self._write(start)
        self._commit()

    def _stand_in(self, start: Any) -> None:
        """Raises the recorded outcome, or the stop. It returns if the tool is to run."""
        name, span_id = start.tool.name, span_id_of(start)
        with self._lock:
            call = self._history.take_tool(start)
        if call is None:
            if name in self._history.plain_tools:
                self._stop_unless_safe(name, "was a plain function when it ran before, so its results are not known")
            return
        error = _error_from(call.error) if call.error else None
        problem = _NO_SPAN if name in self._plain_tools else call.problem
        if problem or (call.error and error is None):
            self._stop_unless_safe(name, problem or "raised an error whose class this program has not defined")
            return self._note(tool_span=span_id_of(call.start), run_again_as=span_id)
        answer = self._stand_ins[span_id] = _ResumedTool(_stop_message(name, _NOT_TAKEN), call.result, error)
        self._given[span_id] = call
        self._history.used_up.add(span_id_of(call.start))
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
        span_id = span_id_of(end)
        if call := self._given.get(span_id):
            if end.refused and end.stopped_by != _ResumedTool._stopped_by:  # a guard overruled the recorded outcome
                with self._lock:
                    del self._stand_ins[span_id]
                    self._history.used_up.discard(span_id_of(call.start))
                    self._history.keep(call)
            span_id = span_id_of(call.start)
        else:
            if not end.refused and (note := _note_on(end)):
                self._note(tool_span=span_id, **note)
                if end.outcome in ("ok", "error") and "problem" in note:
                    self._warn_of(end.tool.name, note["problem"])
            self._write(end)
        if end.exception is not None and end.outcome == "error":
            self._raised[f"{type_name(end.exception)}: {exception_text(end.exception)}\n"] = span_id
            self._raised_last.append(span_id)

    def _stop_unless_safe(self, name: str, problem: str) -> None:
        if name not in self._rerun:
            raise self.fail(ResumeError(_stop_message(name, problem)))

    def _warn_of(self, name: str, problem: str) -> None:
        if name not in self._rerun and self._is_first_warning(name):
            warn("A resumed run will stop at the tool %r, unless rerun= names it. It %s.", name, problem)

    def finish(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Note the tools whose recorded outcome would only end the next attempt as it ended this one."""
        text = "" if error is None else traceback_text(error)
        fatal = {span_id for line, span_id in self._raised.items() if line in text}
        for span_id in fatal.union(() if self.failure else self._raised_last):
            self._note(tool_span=span_id, problem="raised the error that ended the run, and may have done some work")
        for span_id, answer in self._stand_ins.items():
            if not answer.was_given and (error is None or str(answer) in text):
                self._note(tool_span=span_id_of(self._given[span_id].start), problem=_NOT_TAKEN)


def _is_real(event: Any, tool_event_class: type[ToolExecutionStartEvent | ToolExecutionResultEvent]) -> bool:
    return isinstance(event, tool_event_class) and event.owns_span and not event.inferred


def _stop_message(name: str, problem: str) -> str:
    return (
        f"the run was stopped before the tool {name!r} could run a second time. It {problem}. "
        f"If it is safe to run again, resume with rerun=[{name!r}]."
    )


def _digest_of(route: Route, prompt: Prompt) -> tuple[str, tuple[str, ...]]:
    """Also gives the stamps, which the digest leaves out."""
    settings = {name: value for name, value in route.body.items() if name not in _NOT_SETTINGS}
    kept = [vars(message).get("_digest") or _digest_of_message(message) for message in prompt.messages]
    digests, stamps = zip(*kept, strict=True)
    head = json.dumps([route.model.model_id, route.model.provider, settings], sort_keys=True).encode()
    return hashlib.sha256(head + b"".join(digests)).hexdigest(), tuple(itertools.chain(*stamps))


def _digest_of_message(message: Message) -> tuple[bytes, tuple[str, ...]]:
    """A conversation's prompts share their messages, so each message keeps its own."""
    lines, stamps, media = _matching.wording_of_message(_matching.WHOLE.apply(message))
    digest = hashlib.sha256(json.dumps([lines, media], sort_keys=True).encode()).digest() if lines or media else b""
    vars(message)["_digest"] = digest, stamps
    return digest, stamps


def _key_and_traits(start: Any) -> tuple[_matching.Lines, _matching.Traits]:
    return _matching.wording_of(start.tool_request).lines, (
        _matching.agent_at(start.span),
        start.tool_request.tool_request_id,
    )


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
        return repr(_matching.WHOLE.apply(value)) == repr(value)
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
    rerun = _matching.tool_names(rerun, "rerun is")
    if os.path.exists(path := os.fsdecode(path)) and not os.path.isfile(path):
        raise ResumeError(f"{path} cannot be resumed, as it is not a regular file")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(io.FileIO(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)))
        _lock(file)
        if has_events := os.path.getsize(path) > 0:
            _check_is_ours(path)
        history = _History(read_events(os.path.abspath(path)) if has_events else ())
        recorder = stack.enter_context(Recorder(path, _matching.WHOLE))
        attempt = _Attempt(history, file, recorder, rerun)
        stack.enter_context(eventbus.events_dropped.connected_to(attempt.stop_for_loss, sender=recorder))
        stack.enter_context(observe(with_mcp=True))
        stack.enter_context(attempt.block())
        stack.push(attempt.finish)
        yield
