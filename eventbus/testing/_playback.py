"""Answers from a recorded run."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import eventbus
from eventbus import LlmCompletion, Prompt, Span, get_event_listeners, is_masked
from eventbus._core.delivery import is_refused_already
from eventbus._core.errors import ToolAnswer
from eventbus._core.waiting import defer
from eventbus._formats.routes import Route
from eventbus._formats.writing import ScriptItem
from eventbus._support.log import warn
from eventbus._text.terminal import counted
from eventbus._wire.answers import IN_A_THREAD, Answer, PlaybackError
from eventbus.recording import RecordedRun
from eventbus.recording._matching import Pool, Traits, lines_of, traits_of
from eventbus.recording._tree import Run
from eventbus.testing._recorded import Recorded, calls_of, check_uncut, pick_run
from eventbus.testing._scripts import HttpError, Script, Source, answer_with, answering, unbilled_answer

_NO_TOOLS = "It has no tool calls at all: record with the framework's adapter on, as libraries='all' does."


class _RecordedTool(ToolAnswer, PlaybackError):  # noqa: N818
    """A tool's recorded outcome. Where no producer takes it, it is the error that says so."""

    _stands_in = True
    _stopped_by = "PlaybackError"
    was_given = False

    def __init__(self, message: str, call: Recorded | None = None) -> None:
        super().__init__(message)
        if call:
            self._result, self._error = call.end.tool_result.content, call.tool_error

    def give(self) -> Any:
        self.was_given = True
        if self._error:
            raise self._error from None
        return self._result


class _Player(Source):
    event_classes = (
        eventbus.LlmGenerationRequestEvent,
        eventbus.LlmGenerationResponseEvent,
        eventbus.ToolExecutionStartEvent,
        eventbus.ToolExecutionResultEvent,
    )
    refuses_starts = True

    def __init__(self, run: Run, by_prompt: bool, tools: frozenset[str] | None, then: Script | None) -> None:
        """`tools` are the names to stand in for, or None for all."""
        super().__init__()
        self._by_prompt, self._tool_names, self._then = by_prompt, tools, then
        calls = calls_of(run, self._stands_in_for)
        for call in calls.chats if by_prompt else ():
            if is_masked(call.start.prompt):
                raise PlaybackError("the recording's prompts are masked, so none can be matched; pass match='order'")
            check_uncut("a prompt, which match='order' would not need,", call.start.prompt.messages)
        self._agents = {_agent_of(call.start.span) for call in calls.chats}
        self._chats = Pool(
            (lines_of(call.start.prompt), _traits_at(call.start), call)
            if by_prompt
            else (_agent_of(call.start.span), (), call)
            for call in calls.chats
        )
        self._embeddings = Pool((call.start.model.model_id, (), call) for call in calls.embeddings)
        self._tools = Pool((lines_of(call.start.tool_request), (), call) for call in calls.tools)
        self._has_tools = bool(calls.tools)
        #: By the id of the tool's span.
        self._tools_given: dict[object, _RecordedTool] = {}
        #: By span id, the starts of open model spans. A recording has their prompts, which differ from the wire's.
        self._starts: dict[str, eventbus.LlmGenerationRequestEvent] = {}

    def _stands_in_for(self, name: str) -> bool:
        return self._tool_names is None or name in self._tool_names

    def __call__(self, event: Any) -> None:
        if isinstance(event, eventbus.ToolExecutionStartEvent):
            # The answer is deferred where it can be, so that a guard which awaits an approval is asked all the same.
            if self._answers_for(event) and not defer(self, event, functools.partial(self._stand_in_later, event)):
                self._stand_in(event)
        elif isinstance(event, eventbus.ToolExecutionResultEvent):
            if event.refused and event.stopped_by != _RecordedTool._stopped_by and event.span:  # a guard overruled it
                self._tools_given.pop(event.span.span_id, None)
        elif isinstance(event, eventbus.LlmGenerationRequestEvent) and event.span:
            self._starts[event.span.span_id] = event
        elif event.span:
            self._starts.pop(event.span.span_id, None)

    def _answers_for(self, start: Any) -> bool:
        if not self._stands_in_for(start.tool.name) or is_refused_already():
            return False
        return _players_here()[-1:] in ([self], [])  # a script has no say in tools

    async def _stand_in_later(self, start: Any) -> None:
        self._stand_in(start)

    def _stand_in(self, start: Any) -> None:
        name = start.tool.name
        with self._lock:
            if (call := self._tools.take_like([start.tool_request])) is None:
                nearest = "It has no tool calls left." if self._has_tools else _NO_TOOLS
                nearest = self._tools.difference([start.tool_request]) if self._tools else nearest
                problem = (
                    f"the recording has no result for this call of the tool {name!r}, which was not run. {nearest}"
                )
                raise self.fail(PlaybackError(problem))
            answer = _RecordedTool(
                f"the tool {name!r} was not run, and its caller cannot take a recorded result in its place. "
                "Call it in this process, as a @traced(kind='tool') function, or leave it out of tools=[...].",
                call,
            )
            self._tools_given[start.span and start.span.span_id] = answer
        raise answer

    def failures(self) -> list[eventbus.RunStopped]:
        return [*super().failures(), *(each for each in self._tools_given.values() if not each.was_given)]

    def find_answer(self, route: Route, span: Span | None) -> Answer:
        if route.reply.operation != "chat":
            return self._embed(route)
        prompt = route.reply.read_prompt(route.body)
        around = list(filter(None, map(self._starts.get, (span.span_id, span.parent_span_id or "")))) if span else []
        prompts = [*(start.prompt for start in around), prompt]
        traits = _traits_at(around[0]) if around else traits_of(route.model, prompt, _agent_of(span))
        with self._lock:
            call = self._chats.take_like(prompts, traits) if self._by_prompt else self._chats.take(self._queue_of(span))
            if call is None:
                script = self._script_for(route, span, prompts)
                item = script.take(route)
        if call and route.is_streamed and (failure := call.stream_failure):
            return answer_with(route, call.end.completion, failure)
        return answer_with(route, call.reply) if call else script.answer(item, route, prompt)

    def _queue_of(self, span: Span | None) -> tuple[str, ...]:
        """A recording that was made without a framework's adapter knows of no agents."""
        return () if self._agents == {()} else _agent_of(span)

    def _script_for(self, route: Route, span: Span | None, prompts: list[Prompt]) -> Script:
        request = f"a request to {route.model.model_id!r}, which was not sent"
        if self._by_prompt and self._unused():
            advice = "To play a run whose prompts have changed, pass match='order'."
            raise PlaybackError(f"no recorded prompt matches {request}. {self._chats.difference(prompts)}\n{advice}")
        if self._then is None:
            whose = (
                f" for the agent {'/'.join(agent)!r}" if not self._by_prompt and (agent := self._queue_of(span)) else ""
            )
            raise PlaybackError(
                f"the recording has no answers left{whose} at {request}. Script further ones with then=[...]."
            )
        return self._then

    def _embed(self, route: Route) -> Answer:
        with self._lock:
            call = self._embeddings.take(route.model.model_id)
        if call is None or route.reply.operation != "embeddings":
            return unbilled_answer(route, LlmCompletion(""))
        if isinstance(output := call.end.output, dict) and "dimensions" in output:
            route = route._replace(body={"dimensions": output["dimensions"]} | route.body)
        return (
            answer_with(route, reply) if isinstance(reply := call.reply, HttpError) else unbilled_answer(route, reply)
        )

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


class _StrayTools(eventbus.EventListener):
    """Hears the whole process, and refuses a player's tools in a thread that inherited no block."""

    refuses_starts = True

    def __init__(self, player: _Player) -> None:
        self._player = player

    def __call__(self, start: Any) -> None:
        if self._player._stands_in_for(name := start.tool.name) and not _sources_here():
            problem = f"the tool {name!r} was called in a thread that inherited no scripted block, and was not run"
            raise self._player.fail(PlaybackError(f"{problem}. {IN_A_THREAD}"))


def _sources_here() -> list[Source]:
    return [each for each in get_event_listeners() if isinstance(each, Source)]


def _players_here() -> list[Source]:
    return [each for each in _sources_here() if isinstance(each, _Player)]


def observing_mcp() -> contextlib.AbstractContextManager[object]:
    """MCP is not among "all" libraries, and a call that its adapter does not see would run."""
    is_in_use = "mcp" in sys.modules
    try:
        if is_in_use or importlib.util.find_spec("mcp"):
            from eventbus.integrations import mcp

            return mcp._keep_instrumented()
    except ImportError as error:
        if is_in_use:
            warn("MCP's tools are neither recorded nor stood in for: %s", error)
    return contextlib.nullcontext()


def _traits_at(start: eventbus.LlmGenerationRequestEvent) -> Traits:
    return traits_of(start.llm, start.prompt, _agent_of(start.span))


def _agent_of(span: Span | None) -> tuple[str, ...]:
    return span.agent_path if span else ()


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
    names = None if tools == "recorded" else frozenset(() if tools == "live" else _tool_names(tools))
    script = None if then is None else Script(then)
    run = pick_run(source, trace)
    called = {node.start.tool.name for node in run.nodes if isinstance(node.start, eventbus.ToolExecutionStartEvent)}
    if missing := (names or frozenset()) - called:
        raise PlaybackError(f"tools= names {min(missing)!r}, which the recorded run never called")
    player = _Player(run, match == "prompt", names, script)
    with answering(player), _keeping_tools_from_running(player) if names != frozenset() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _keeping_tools_from_running(player: _Player) -> Iterator[None]:
    with observing_mcp(), eventbus.signal_for(eventbus.ToolExecutionStartEvent).connected_to(_StrayTools(player)):
        yield


def _tool_names(tools: object) -> list[str]:
    names: list[Any] = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [None]
    if not all(isinstance(name, str) for name in names):
        raise ValueError(f"tools must be 'live', 'recorded' or a list of tools' names, not {tools!r}")
    return names
