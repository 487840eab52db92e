"""Answers from a recording, whose prompts may be redacted."""

import contextlib
import functools
import itertools
import operator
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import eventbus
from eventbus import (
    MASK,
    REDACTED,
    LlmCompletion,
    LlmModel,
    Prompt,
    Span,
    ToolExecutionStartEvent,
    is_masked,
    signal_for,
)
from eventbus._core.waiting import defer
from eventbus._formats.routes import Route
from eventbus._formats.writing import ScriptItem
from eventbus._records.masking.shapes import PERSONAL_KINDS
from eventbus._support.patches import observe
from eventbus._text.terminal import clip, counted
from eventbus._wire.answers import IN_A_THREAD, Answer, PlaybackError, answerers_here
from eventbus.recording import RecordedRun
from eventbus.recording._matching import (
    WHOLE,
    Lines,
    Pool,
    RecordedTool,
    Traits,
    agent_at,
    span_id_of,
    tool_names,
    wording_of,
)
from eventbus.recording._tree import Run
from eventbus.testing._recorded import Recorded, calls_of, check_uncut, pick_runs
from eventbus.testing._scripts import HttpError, Script, Source, answer_with, unbilled_answer

_NO_TOOLS = "It has no tool calls at all: record with the framework's adapter on, as instrument() does."
_MAKE_IT_TRACED = "Record and call it as a @eventbus.traced(kind='tool') function, or leave it out of tools=[...]."
_CONTEXT = 40
_PERSONAL = re.compile(rf"\[REDACTED:({'|'.join(sorted(PERSONAL_KINDS))})\]")
_WITHHELD = re.compile(rf"(?!{_PERSONAL.pattern.replace('(', '(?:')})\[REDACTED:\w+\]|{re.escape(MASK)}")
# Looser than the redactor's own shapes, since a policy may have had a pattern of its own for the kind.
_ADDRESS, _NUMBER = r"\S{1,256}@\S{1,256}", r"[^a-z\n]{1,64}"


def _fits(recorded: str, live: str) -> bool:
    """Personal data matches other data of its kind. A secret matches any text, as a test has another in its place."""
    if recorded == live or not (marks := [at for mark in ("[REDACTED:", MASK) if (at := recorded.find(mark)) >= 0]):
        return recorded == live
    if not live.startswith(recorded[: min(marks)]):
        return False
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
    pairs = zip(recorded, live, strict=False)
    return next(
        (at for at, (one, other) in enumerate(pairs) if one[0] != other[0] or not _fits(one[1], other[1])),
        min(len(recorded), len(live)),
    )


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
    was = REDACTED.apply(was)
    start = max(_common_length(was, now) - _CONTEXT, 0) if speaker == now_speaker else 0
    shown = [f"{'…' * bool(start)}{clip(text[start:], 3 * _CONTEXT)}" for text in (was, now)]
    rows = f"  recorded ({speaker}): {shown[0]}\n  now      ({now_speaker}): {shown[1]}"
    return f"The nearest differs at item {at + 1}:\n{rows}"


def _line_at(lines: Lines, at: int) -> tuple[str, str]:
    return lines[at] if at < len(lines) else ("nothing", "")


def _nearness(pair: tuple[Lines, Lines]) -> tuple[int, int, int]:
    at = _agreeing(*pair)
    shared = _common_length(*(" ".join(_line_at(lines, at)) for lines in pair))
    return at, shared, -abs(len(pair[0]) - len(pair[1]))


def _common_length(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _traits_of(model: LlmModel, prompt: Prompt, span: Span | None) -> Traits:
    """A program may put one question to several models or agents, or about several pictures."""
    _, stamps, media = wording_of(prompt)
    tools = tuple(tool.name for tool in prompt.tools)
    return stamps, model.model_id, agent_at(span), tools, str(REDACTED.apply(media))


class _PlayedTool(RecordedTool, PlaybackError):  # noqa: N818
    _stopped_by = "PlaybackError"


class _Player(Source):
    event_classes = (
        eventbus.LlmGenerationRequestEvent,
        eventbus.LlmGenerationResponseEvent,
        ToolExecutionStartEvent,
        eventbus.ToolExecutionResultEvent,
    )

    def __init__(self, runs: list[Run], by_prompt: bool, tools: frozenset[str] | None, then: Script | None) -> None:
        """`tools` are the names to stand in for, or None for all."""
        super().__init__()
        self._by_prompt, self._tool_names, self._then = by_prompt, tools, then
        self._chats, self._embeddings, self._tools = Pool[Recorded](), Pool[Recorded](), Pool[Recorded]()
        calls = calls_of(runs, self._stands_in_for)
        for call in calls.chats:
            start = call.start
            if not by_prompt:
                self._chats.add(agent_at(start.span), (), call)
            elif is_masked(start.prompt):
                raise PlaybackError("the recording's prompts are masked, so none can be matched; pass match='order'")
            else:
                self._chats.add(wording_of(start.prompt).lines, _traits_of(start.llm, start.prompt, start.span), call)
        check_uncut("a prompt, which match='order' would not need,", set().union(*self._chats.by_key))
        for call in calls.embeddings:
            self._embeddings.add(call.start.model.model_id, (), call)
        for call in calls.tools:
            self._tools.add(wording_of(call.start.tool_request).lines, (), call)
        self._agents = {agent_at(call.start.span) for call in calls.chats}
        self._called_tools = {call.start.tool.name for call in calls.tools}
        #: By span id, the starts of open model spans. A recording has their prompts, which differ from the wire's.
        self._starts: dict[str, eventbus.LlmGenerationRequestEvent] = {}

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
                script = self._script_for(route, span, prompts)
                item = script.take(route)
        if call and route.is_streamed and (failure := call.stream_failure):
            return answer_with(route, call.end.completion, failure)
        return answer_with(route, call.reply) if call else script.answer(item, route, prompt)

    def _queue_of(self, span: Span | None) -> tuple[str, ...]:
        """A recording that was made without a framework's adapter knows of no agents."""
        return () if self._agents == {()} else agent_at(span)

    def _script_for(self, route: Route, span: Span | None, prompts: list[Prompt]) -> Script:
        request = f"a request to {route.model.model_id!r}, which was not sent"
        if self._by_prompt and self._unused():
            advice = "To play a run whose prompts have changed, pass match='order'."
            raise PlaybackError(f"no recorded prompt matches {request}. {_difference(self._chats, prompts)}\n{advice}")
        if self._then is None:
            agent = "" if self._by_prompt else "/".join(self._queue_of(span))
            problem = f"the recording has no answers left{agent and f' for the agent {agent!r}'} at {request}"
            raise PlaybackError(f"{problem}. Script further ones with then=[...].")
        return self._then

    def answer_other(self, route: Route) -> Answer:
        with self._lock:
            call = self._embeddings.take(route.model.model_id)
        if call is None or route.reply.operation != "embeddings":
            return unbilled_answer(route, LlmCompletion(""))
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
        if self._then:
            self._then.check_all_used()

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
    names = (
        None if tools == "recorded" else tool_names(() if tools == "live" else tools, "tools is 'live', 'recorded' or")
    )
    if isinstance(then, str):
        raise TypeError(
            "then is a script of further replies, such as ['Done.']. To go on with the real model where a recording "
            "ends, use eventbus.recording.resume."
        )
    script = None if then is None else Script(then)
    runs = pick_runs(source, trace)
    starts = [node.start for run in runs for node in run.nodes]
    called = {start.tool.name for start in starts if isinstance(start, ToolExecutionStartEvent)}
    if missing := (names or frozenset()) - called:
        raise PlaybackError(f"tools= names {min(missing)!r}, which the recorded run never called")
    player = _Player(runs, match == "prompt", names, script)
    with player.block(), contextlib.ExitStack() as handles:
        if names != frozenset():
            handles.enter_context(observe(libraries=(), with_mcp=True))
            handles.enter_context(signal_for(ToolExecutionStartEvent).connected_to(player.refuse_if_stray))
        yield
