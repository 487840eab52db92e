"""Answers from a recording, whose prompts may be redacted."""

import builtins
import contextlib
import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import eventbus
from eventbus import (
    MASK,
    REDACTED,
    EndSpanEvent,
    Event,
    LlmCompletion,
    LlmModel,
    Prompt,
    RecordedError,
    Span,
    ToolExecutionStartEvent,
    is_masked,
    paid_call,
    signal_for,
)
from eventbus._core.errors import defer
from eventbus._core.event import span_id_of
from eventbus._formats.routes import Route
from eventbus._formats.writing import ScriptItem
from eventbus._records.masking.policy import TRUNCATED
from eventbus._records.masking.shapes import PERSONAL_KINDS
from eventbus._spans.conversation import common_length
from eventbus._spend.calls import CallReader, CallState
from eventbus._support.patches import observe
from eventbus._text import counted
from eventbus._wire.answers import IN_A_THREAD, Answer, PlaybackError, answerers_here
from eventbus.recording import RecordedRun
from eventbus.recording._matching import (
    WHOLE,
    Lines,
    Pool,
    RecordedTool,
    Traits,
    agent_at,
    tool_names,
    wording_of,
)
from eventbus.recording._reading import Inputs
from eventbus.recording._summary import excerpts
from eventbus.recording._tree import Run, build_runs, in_order_heard
from eventbus.testing._scripts import HttpError, Script, answer_with, unbilled_answer

_MAX_LISTED = 5
_CONTEXT = 40
_NO_TOOLS = "It has no tool calls at all: record with the framework's adapter on, as instrument() does."
_MAKE_IT_TRACED = "Record and call it as a @eventbus.traced(kind='tool') function, or leave it out of tools=[...]."
_PERSONAL = re.compile(rf"\[REDACTED:({'|'.join(sorted(PERSONAL_KINDS))})\]")
_WITHHELD = re.compile(rf"(?!{_PERSONAL.pattern.replace('(', '(?:')})\[REDACTED:\w+\]|{re.escape(MASK)}")
# Looser than the redactor's own shapes, since a policy may have had a pattern of its own for the kind.
_ADDRESS, _NUMBER = r"\S{1,256}@\S{1,256}", r"[^a-z\n]{1,64}"


class Recorded(NamedTuple):
    """A call of a model or a tool."""

    start: Any
    end: Any

    @property
    def reply(self) -> LlmCompletion | HttpError:
        """A failure with no status comes back as a gateway's: 504 for a timeout, and otherwise 502."""
        error, reply = self.end.exception, getattr(self.end, "completion", None)
        if reply is None:
            bill = {name: getattr(self.end, name) for name in ("model_id", "service_tier", "reported_cost")}
            reply = LlmCompletion("", self.end.token_usage, **bill)
        if self.end.outcome != "error" or reply.finish_reason or (reply.token_usage and reply.token_usage.total_tokens):
            return reply
        status = getattr(error, "status_code", None) or 0
        status = status if status >= 400 else 504 if getattr(error, "is_timeout", False) else 502
        return HttpError(status, str(error or "") or "the recorded request failed")

    @property
    def stream_failure(self) -> str | None:
        """The error, if the reply broke off after it had begun."""
        reply = getattr(self.end, "completion", None)
        if self.end.outcome != "error" or reply is None or reply.finish_reason:
            return None
        has_used_tokens = reply.token_usage and (reply.token_usage.input_tokens or reply.token_usage.output_tokens)
        has_begun = str(reply) or reply.reasoning or reply.message.tool_requests or has_used_tokens
        return (str(self.end.exception or "") or "the recorded stream failed") if has_begun else None

    @property
    def is_optional(self) -> bool:
        """A reply that used nothing came from a cache, and a replayed one repeats another. Neither needs a request."""
        return bool(self.end.replayed) or getattr(self.end.completion.token_usage, "total_tokens", None) == 0

    @property
    def tool_error(self) -> BaseException | None:
        """As the built-in class of that name, where there is one."""
        error = self.end.exception
        kind = getattr(builtins, getattr(error, "type_name", ""), None)
        if not (isinstance(error, RecordedError) and isinstance(kind, type) and issubclass(kind, Exception)):
            return error and RecordedError(error.type_name, error.message, "", (), error.status_code, error.is_timeout)
        text = error.message
        if kind is KeyError and len(text) > 1 and text[0] == text[-1] in "'\"":  # it shows its argument's repr
            text = text[1:-1]
        try:
            return kind(text)
        except TypeError:  # it needs further arguments, as UnicodeDecodeError does
            return error


def _pick_runs(source: str | os.PathLike[str] | RecordedRun, trace: str | None) -> list[Run]:
    if not isinstance(source, str | os.PathLike | RecordedRun):
        raise TypeError(f"playback takes a recording's path or a RecordedRun, not {type(source).__name__}")
    runs = [source._tree] if isinstance(source, RecordedRun) else build_runs(Inputs(source).events(), lambda _: False)
    if trace is None:
        return runs
    picked = [run for run in runs if run.trace_id and run.trace_id.startswith(trace.lower())]
    if len(picked) == 1:
        return picked
    listed = ", ".join(run.trace_id for run in (picked or runs)[:_MAX_LISTED] if run.trace_id)
    problem = f"{len(picked)} runs whose trace ids begin" if picked else "no run whose trace id begins"
    raise PlaybackError(f"the recording has {problem} with {trace!r}. Pass trace= one of these ids: {listed}")


def _events_to_play(runs: list[Run], stands_in_for: Callable[[str], bool]) -> list[Event]:
    """Without those inside a tool that will not run. Raises `PlaybackError` for a run that cannot be played."""
    if any(run.is_cut for run in runs):
        raise PlaybackError(
            "the recording is truncated: a span in it lacks its start, so some answers may be missing. "
            "If a Recorder holds runs back with keep= or only_on_error=, give it a larger buffer_bytes."
        )
    events: list[Event] = []
    nodes = [root for run in runs for root in run.roots]
    for node in nodes:
        events += node.events
        if not (isinstance(node.start, ToolExecutionStartEvent) and stands_in_for(node.start.tool.name)):
            nodes += node.children
    return sorted(events, key=in_order_heard)


def _calls_in(events: list[Event]) -> Iterator[Recorded]:
    """In the order of their starts. A call that failed comes once for each attempt, as its client will try again."""
    reader, retries = CallReader[None](), Counter[object]()
    starts: dict[object, list[Any]] = {}
    found: list[Recorded] = []
    for event in events:
        span_id = span_id_of(event)
        if isinstance(event, eventbus.RetryEvent):
            retries[span_id] += 1
        is_tool = isinstance(event, ToolExecutionStartEvent | eventbus.ToolExecutionResultEvent)
        if not (is_tool or paid_call(event)):
            continue
        waiting = starts.setdefault((span_id, is_tool, getattr(event, "owns_span", False)), [])
        if not isinstance(event, EndSpanEvent):
            waiting.append(event)
            if not is_tool:
                reader.open(event)
        elif waiting:
            start, call = waiting.pop(0), None if is_tool else reader.close(event)
            is_no_request = call and (call.is_withdrawn or call.is_afterwards or call.state is CallState.COVERED)
            if not (event.refused or is_no_request):
                found.append(Recorded(start, event))
    for each in sorted(found, key=lambda each: each.start.timestamp):
        has_failed = paid_call(each.start) and each.start.owns_span and isinstance(each.reply, HttpError)
        yield from [each] * (1 + retries[span_id_of(each.start)] if has_failed and not each.stream_failure else 1)


def _check_content(what: str, content: object) -> None:
    if is_masked(content):
        raise PlaybackError(
            f"the recording is masked, so it lacks {what}. Record one that plays with Recorder(path, masking=REDACTED)."
        )
    _check_uncut(what, content)


def _check_uncut(what: str, content: object) -> None:
    if TRUNCATED in str(WHOLE.apply(content)):
        raise PlaybackError(
            f"{what} was cut at a size limit when it was recorded. Record it again under a policy with higher limits, "
            "as in REDACTED.derive(max_text=..., max_values=..., max_depth=...)."
        )


def _fits(recorded: str, live: str) -> bool:
    """Personal data matches other data of its kind. A secret matches any text, as a test has another in its place."""
    marks = [at for mark in ("[REDACTED:", MASK) if (at := recorded.find(mark)) >= 0] if recorded != live else []
    if not (marks and live.startswith(recorded[: min(marks)])):
        return recorded == live
    position = 0
    for piece in _pieces(recorded):
        if (found := piece.search(live, position)) is None:
            return False
        position = found.end()
    return True


@functools.lru_cache(maxsize=256)
def _pieces(recorded: str) -> list[re.Pattern[str]]:
    """The text between the secrets. One pattern for all of it could take very long to fail."""
    patterns = []
    for piece in _WITHHELD.split(recorded):
        parts = _PERSONAL.split(piece)
        shapes = [rf"(?:\[REDACTED:{kind}\]|{_ADDRESS if kind == 'email' else _NUMBER}?)" for kind in parts[1::2]]
        patterns.append("".join(re.escape(text) + shape for text, shape in zip(parts[::2], [*shapes, ""], strict=True)))
    patterns[0] = r"\A" + patterns[0]
    patterns[-1] += r"\Z"
    return list(map(re.compile, patterns))


def _agreeing(recorded: Lines, live: Lines) -> int:
    """How many lines agree, from the first."""
    fitting = (one[0] == other[0] and _fits(one[1], other[1]) for one, other in zip(recorded, live, strict=False))
    return sum(itertools.takewhile(bool, fitting))


def _take_like(pool: Pool[Recorded], subjects: list[Any], traits: Traits = ()) -> Recorded | None:
    """`subjects` are one call as each layer saw it."""
    seen = []
    for masking in (WHOLE, REDACTED):
        for subject in subjects:
            seen.append(live := wording_of(subject, masking).lines)
            if call := pool.take(live, traits):
                return call
    fitting = (key for key in pool.by_key for live in seen if len(key) == len(live) == _agreeing(key, live))
    return pool.take(next(fitting, None), traits)


def _difference(pool: Pool[Recorded], subjects: list[Any]) -> str:
    """The first place where the nearest recorded call differs, redacted."""
    seen = [wording_of(subject, REDACTED).lines for subject in subjects]
    recorded, live = max(((key, live) for key in pool.by_key for live in seen), key=_nearness)
    at = _agreeing(recorded, live)
    (speaker, was), (now_speaker, now) = _line_at(recorded, at), _line_at(live, at)
    shown = excerpts(REDACTED.apply(was), now, _CONTEXT if speaker == now_speaker else len(now), 3 * _CONTEXT)
    rows = f"  recorded ({speaker}): {shown[0]}\n  now      ({now_speaker}): {shown[1]}"
    return f"The nearest differs at item {at + 1}:\n{rows}"


def _line_at(lines: Lines, at: int) -> tuple[str, str]:
    return lines[at] if at < len(lines) else ("nothing", "")


def _nearness(pair: tuple[Lines, Lines]) -> tuple[int, int, int]:
    at = _agreeing(*pair)
    shared = common_length(*(" ".join(_line_at(lines, at)) for lines in pair))
    return at, shared, -abs(len(pair[0]) - len(pair[1]))


def _traits_of(model: LlmModel, prompt: Prompt, span: Span | None) -> Traits:
    """A program may put one question to several models or agents, or about several pictures."""
    _, stamps, media = wording_of(prompt)
    tools = tuple(tool.name for tool in prompt.tools)
    return stamps, model.model_id, agent_at(span), tools, str(REDACTED.apply(media))


class _PlayedTool(RecordedTool, PlaybackError):  # noqa: N818
    _stopped_by = "PlaybackError"


class _Player(Script):
    """Answers from a recording, and after its last call from the script."""

    refuses_starts = True
    event_classes = (
        eventbus.LlmGenerationRequestEvent,
        eventbus.LlmGenerationResponseEvent,
        ToolExecutionStartEvent,
        eventbus.ToolExecutionResultEvent,
    )

    def __init__(self, runs: list[Run], by_prompt: bool, tools: frozenset[str] | None, then: Any) -> None:
        """`tools` are the names to stand in for, or None for all."""
        super().__init__(() if then is None else then)
        self._by_prompt, self._tool_names, self._has_script = by_prompt, tools, then is not None
        self._chats, self._embeddings, self._tools = Pool[Recorded](), Pool[Recorded](), Pool[Recorded]()
        for call in _calls_in(_events_to_play(runs, self._stands_in_for)):
            self._add(call)
        _check_uncut("a prompt, which match='order' would not need,", set().union(*self._chats.by_key))
        self._agents = {agent_at(call.start.span) for call in self._chats}
        self._called_tools = {call.start.tool.name for call in self._tools}
        #: By span id, the starts of open model spans. A recording has their prompts, which differ from the wire's.
        self._starts: dict[str, eventbus.LlmGenerationRequestEvent] = {}

    def _add(self, call: Recorded) -> None:
        start, end = call
        if isinstance(start, eventbus.LlmGenerationRequestEvent):
            _check_content("a model's reply", end.completion._with(provider_reply=None))  # it plays without that
            if not self._by_prompt:
                self._chats.add(agent_at(start.span), (), call)
            elif is_masked(start.prompt):
                raise PlaybackError("the recording's prompts are masked, so none can be matched; pass match='order'")
            else:
                self._chats.add(wording_of(start.prompt).lines, _traits_of(start.llm, start.prompt, start.span), call)
        elif getattr(start, "operation", None) == "embeddings":
            self._embeddings.add(start.model.model_id, (), call)
        elif isinstance(start, ToolExecutionStartEvent) and start.owns_span and self._stands_in_for(start.tool.name):
            _check_content(f"the result of the tool {start.tool.name!r}", end.tool_result.content)
            self._tools.add(wording_of(start.tool_request).lines, (), call)

    def _stands_in_for(self, name: str) -> bool:
        return self._tool_names is None or name in self._tool_names

    def __call__(self, event: Any) -> None:
        if isinstance(event, ToolExecutionStartEvent):
            # The answer is deferred where it can be, so that a guard which awaits an approval is asked all the same.
            if self._answers_for(event) and not defer(self, event, functools.partial(self._stand_in_later, event)):
                self._stand_in(event)
        elif isinstance(event, eventbus.ToolExecutionResultEvent):
            if event.refused and event.stopped_by != _PlayedTool._stopped_by:  # a guard overruled it
                self._stand_ins.pop(span_id_of(event), None)
        elif isinstance(event, eventbus.LlmGenerationRequestEvent) and event.span:
            self._starts[event.span.span_id] = event
        elif event.span:
            self._starts.pop(event.span.span_id, None)

    def _answers_for(self, start: Any) -> bool:
        return not start.inferred and self._stands_in_for(start.tool.name) and self._decides_on_tool()

    def _may_refuse_tools(self, span: Span) -> bool:
        return self._tool_names != frozenset()

    def _judge_tool_call(self, start: Any, is_forced: bool) -> None:
        """A reply asks for a plain function. One that the request forced may only be the shape of its output."""
        name = start.tool.name
        if self._answers_for(start) and (name in self._called_tools or not is_forced):
            problem = f"a reply asks for the tool {name!r}, which cannot be stood in for, so the reply was held back"
            raise self.fail(PlaybackError(f"{problem}. {_MAKE_IT_TRACED}"))

    async def _stand_in_later(self, start: Any) -> None:
        self._stand_in(start)

    def _stand_in(self, start: Any) -> None:
        name = start.tool.name
        with self._lock:
            if (call := _take_like(self._tools, [start.tool_request])) is None:
                nearest = "It has no tool calls left." if self._called_tools else _NO_TOOLS
                nearest = _difference(self._tools, [start.tool_request]) if self._tools.by_key else nearest
                problem = f"the recording has no result for this call of the tool {name!r}, which was not run"
                raise self.fail(PlaybackError(f"{problem}. {nearest}"))
            answer = self._stand_ins[span_id_of(start)] = _PlayedTool(
                f"the tool {name!r} was not run, and its caller cannot take a recorded result. {_MAKE_IT_TRACED}",
                call.end.tool_result.content,
                call.tool_error,
            )
        raise answer

    def answer_prompt(self, route: Route, prompt: Prompt, span: Span | None) -> Answer:
        around = list(filter(None, map(self._starts.get, (span.span_id, span.parent_span_id or "")))) if span else []
        prompts = [*(start.prompt for start in around), prompt]
        traits = _traits_of(around[0].llm if around else route.model, prompts[0], span)
        with self._lock:
            chats = self._chats
            call = _take_like(chats, prompts, traits) if self._by_prompt else chats.take(self._queue_of(span))
            if call is None:
                self._check_script_may_answer(route, span, prompts)
        if call is None:
            return super().answer_prompt(route, prompt, span)
        if route.is_streamed and (failure := call.stream_failure):
            return answer_with(route, call.end.completion, failure)
        return answer_with(route, call.reply)

    def _queue_of(self, span: Span | None) -> tuple[str, ...]:
        """A recording that was made without a framework's adapter knows of no agents."""
        return () if self._agents == {()} else agent_at(span)

    def _check_script_may_answer(self, route: Route, span: Span | None, prompts: list[Prompt]) -> None:
        request = f"a request to {route.model.model_id!r}, which was not sent"
        if self._by_prompt and self._unused():
            advice = "To play a run whose prompts have changed, pass match='order'."
            raise PlaybackError(f"no recorded prompt matches {request}. {_difference(self._chats, prompts)}\n{advice}")
        if not self._has_script:
            agent = "" if self._by_prompt else "/".join(self._queue_of(span))
            problem = f"the recording has no answers left{agent and f' for the agent {agent!r}'} at {request}"
            raise PlaybackError(f"{problem}. Script further ones with then=[...].")

    def answer_other(self, route: Route) -> Answer:
        with self._lock:
            call = self._embeddings.take(route.model.model_id)
        if call is None or route.reply.operation != "embeddings":
            return super().answer_other(route)
        if isinstance(output := call.end.output, dict) and "dimensions" in output:
            route = route._replace(body={"dimensions": output["dimensions"]} | route.body)
        reply = call.reply
        return answer_with(route, reply) if isinstance(reply, HttpError) else unbilled_answer(route, reply)

    def _unused(self) -> list[Recorded]:
        return [call for call in self._chats if not call.is_optional]

    def check_all_used(self) -> None:
        __tracebackhide__ = True
        if unused := self._unused():
            models = Counter(call.start.llm.model_id for call in unused)
            listed = ", ".join(f"{count} from {model!r}" for model, count in models.items())
            raise PlaybackError(f"the block ended with {counted(len(unused), 'recorded answer')} unused: {listed}")
        super().check_all_used()

    def refuse_if_stray(self, start: Any) -> None:
        """Hears the tools of the whole process."""
        if self._stands_in_for(name := start.tool.name) and not (start.inferred or answerers_here()):
            problem = f"the tool {name!r} was called in a thread that inherited no scripted block, and was not run"
            raise self.fail(PlaybackError(f"{problem}. {IN_A_THREAD}"))


@contextlib.contextmanager
def playback(
    source: str | os.PathLike[str] | RecordedRun,
    *,
    trace: str | None = None,
    match: Literal["prompt", "order"] = "prompt",
    tools: Literal["live", "recorded"] | Iterable[str] = "live",
    then: Iterable[ScriptItem | HttpError] | None = None,
) -> Iterator[None]:
    """A block whose model requests get a recorded run's answers, through whatever client sends them.

    An answer goes to the request with the same messages, or with `match="order"` to its agent's next one. The tools
    that `tools` names, or all with "recorded", do not run and give their recorded outcome. `then` is a script for the
    calls after the recording's last. A request with no answer raises `PlaybackError`, and so do answers left unused.
    """
    __tracebackhide__ = True
    if match not in ("prompt", "order"):
        raise ValueError(f"match must be 'prompt' or 'order', not {match!r}")
    if not isinstance(trace, str | None):
        raise TypeError(f"trace is a trace id, or the start of one, not {type(trace).__name__}")
    given = () if tools == "live" else tools
    names = None if tools == "recorded" else tool_names(given, "tools is 'live', 'recorded' or")
    if isinstance(then, str):
        raise TypeError(
            "then is a script of further replies, such as ['Done.']. To go on with the real model where a recording "
            "ends, use eventbus.recording.resume."
        )
    runs = _pick_runs(source, trace)
    called = {name for run in runs for name in run.facts.named("tool")}
    if missing := (names or frozenset()) - called:
        raise PlaybackError(f"tools= names {min(missing)!r}, which the recorded run never called")
    player = _Player(runs, match == "prompt", names, then)
    with player.block(), contextlib.ExitStack() as handles:
        if names != frozenset():
            handles.enter_context(observe(libraries=(), with_mcp=True))
            handles.enter_context(signal_for(ToolExecutionStartEvent).connected_to(player.refuse_if_stray))
        yield
