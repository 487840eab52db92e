"""The reference agent: ask the model, run the tools that it names, and ask again."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Iterable, MutableSequence
from typing import Any, NamedTuple, Protocol

import attrs

import eventbus
from eventbus._core.errors import ToolAnswer, ToolDenied
from eventbus._formats.writing import ScriptItem, pieces_of, scripted_completion
from eventbus.agent._tools import FunctionTool, allow, call, normalize


class Model(Protocol):
    """The agent opens the LLM span, so a model records no events itself."""

    @property
    def llm(self) -> eventbus.LlmModel: ...

    async def generate(self, prompt: eventbus.Prompt, on_chunk: Callable[[str], None]) -> eventbus.LlmCompletion:
        """Return the reply, passing its text to `on_chunk` as it arrives. Let `on_chunk`'s errors through."""


class ScriptedModel:
    """Gives its replies in order: text, tool requests, a whole completion, or an exception to raise.

    A reply may also be a function from the prompt to one of those. `usage` is reported for each
    reply that is not a whole completion.
    """

    def __init__(
        self, replies: Iterable[ScriptItem], *, usage: eventbus.TokenUsage | None = None, model_id: str = "scripted"
    ) -> None:
        self.llm = eventbus.LlmModel(model_id)
        self._replies = iter([replies] if isinstance(replies, str) else replies)
        self._usage = usage

    async def generate(self, prompt: eventbus.Prompt, on_chunk: Callable[[str], None]) -> eventbus.LlmCompletion:
        reply = next(self._replies, RuntimeError("the ScriptedModel has no replies left"))
        if callable(reply):
            reply = reply(prompt)
        if isinstance(reply, Exception):
            raise reply
        reply = scripted_completion(reply, self._usage)
        for word in pieces_of(str(reply)):
            on_chunk(word)
            await asyncio.sleep(0)  # as a real stream would, so that readers hear it live
        return reply


class _Setup(NamedTuple):
    model: Model
    tools: dict[str, FunctionTool]
    instructions: str | None
    max_iterations: int
    break_if_error: bool
    output_parser: Callable[[str], Any] | None
    confirm: Callable[[eventbus.ToolRequest], Any] | None


class _Decision(NamedTuple):
    requests: tuple[eventbus.ToolRequest, ...] = ()
    is_final: bool = False
    answer: Any = None


class Loop:
    def __init__(self, settings: _Setup, history: list[eventbus.Message]) -> None:
        self.added: list[eventbus.Message] = []
        self._settings = settings
        self._tools = [each.tool for each in settings.tools.values()]
        self._earlier = (
            [eventbus.Message(settings.instructions, "system"), *history] if settings.instructions else history
        )

    async def run(self, question: str) -> tuple[Any, str]:
        await self._add(eventbus.Message(question))
        for iteration in range(self._settings.max_iterations):
            state = eventbus.AgentExecutionState(iteration, current_retrieved_tools=[tool.name for tool in self._tools])
            await eventbus.arecord_event(eventbus.AgentExecutionIterationStartedEvent(execution_state=state))
            await eventbus.arecord_event(eventbus.AgentNextActionDecisionStartEvent(execution_state=state))
            decision = await self._decide(await self._ask_model())
            decided = state._with(tool_call_queue=decision.requests)
            event = eventbus.AgentDecidedNextActionEvent(should_yield=decision.is_final, execution_state=decided)
            await eventbus.arecord_event(event)
            await self._call_tools(decision.requests)
            await eventbus.arecord_event(eventbus.AgentExecutionIterationFinishedEvent(execution_state=state))
            if decision.is_final:
                return decision.answer, "finished"
        return None, "max_iterations"

    async def _add(self, message: eventbus.Message, *, streamed: bool = False) -> None:
        self.added.append(message)
        await eventbus.arecord_event(eventbus.ConversationMessageAddedEvent(message=message, streamed=streamed))

    async def _ask_model(self) -> eventbus.Message:
        prompt = eventbus.Prompt([*self._earlier, *self.added], self._tools)
        is_streamed = False

        def on_chunk(text: str) -> None:
            nonlocal is_streamed
            if not is_streamed:
                block.record(eventbus.ConversationMessageStreamStartedEvent, message=eventbus.Message("", "assistant"))
            is_streamed = True
            block.add_chunk(text)

        async with eventbus.llm_span(self._settings.model.llm, prompt) as block:
            block.expect_tool_spans()
            block.expect_request(own_chunks=True)  # they must follow the event that starts the stream
            completion = await self._settings.model.generate(prompt, on_chunk)
            block.set_result(completion)
            if is_streamed:
                block.record(eventbus.ConversationMessageStreamEndedEvent, message=completion.message)
        await self._add(completion.message, streamed=is_streamed)
        return completion.message

    async def _decide(self, reply: eventbus.Message) -> _Decision:
        parsed: Any = list(reply.tool_requests) or str(reply)
        if self._settings.output_parser and not reply.tool_requests:
            try:
                parsed = self._settings.output_parser(str(reply))
            except Exception as error:
                await eventbus.arecord_event(eventbus.LlmOutputParseErrorEvent(text=str(reply), exception=error))
                await self._add(eventbus.Message(self._as_feedback(error)))
                return _Decision()
        await eventbus.arecord_event(eventbus.LlmOutputParsedEvent(output=parsed))
        requests = parsed if isinstance(parsed, list) else [parsed]
        if not requests or not all(isinstance(request, eventbus.ToolRequest) for request in requests):
            return _Decision(is_final=True, answer=parsed)
        # Providers accept a tool's result only after a message that asked for it.
        self.added[-1] = eventbus.Message(reply.content, reply.role, requests, extra=reply.extra)
        return _Decision(tuple(requests))

    async def _call_tools(self, requests: tuple[eventbus.ToolRequest, ...]) -> None:
        tasks = [asyncio.ensure_future(self._call_tool(request)) for request in requests]
        try:
            texts = await asyncio.gather(*tasks)
        except eventbus.RunStopped:
            await asyncio.wait(tasks)  # a budget lets the calls that it has allowed finish
            raise
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for request, text in zip(requests, texts, strict=True):
            await self._add(
                eventbus.Message(text, "tool", tool_result=eventbus.ToolResult(text, request.tool_request_id))
            )

    async def _call_tool(self, request: eventbus.ToolRequest) -> str:
        """Return what the model is told."""
        tool = self._settings.tools.get(normalize(request.name))
        if tool is None:
            await eventbus.arecord_event(eventbus.ToolNotFoundEvent(tool_request=request))
            known = ", ".join(self._settings.tools) or "none"
            return self._as_feedback(LookupError(f"there is no tool {request.name!r}; the tools are: {known}"))
        try:
            function = tool.prepare(request)
        except ValueError as error:
            await eventbus.arecord_event(
                eventbus.LlmOutputParseErrorEvent(text=_as_text(request.args), exception=error)
            )
            return self._as_feedback(error)
        if tool.needs_confirmation and self._settings.confirm:
            with eventbus.tool_confirmation_span(tool.tool, request) as confirmation:
                said = await call(functools.partial(self._settings.confirm, request))
                confirmation.set_result(said if isinstance(said, str) else said is True)
            if said is not True:
                return f"The user refused this call. {said if isinstance(said, str) else ''}".strip()
            allow(tool.function)
        try:
            try:
                async with eventbus.tool_span(tool.tool, request) as block:
                    block.set_result(result := await call(function))
            except ToolAnswer as answer:
                result = answer.give()
        except Exception as error:
            return self._as_feedback(error)
        return _as_text(result)

    def _as_feedback(self, error: Exception) -> str:
        """A failure as text for the model, unless it must end the run."""
        is_told = isinstance(error, ToolDenied) and not error.stops_run
        is_fatal = self._settings.break_if_error or isinstance(error, eventbus.RunStopped | eventbus.RunInterrupted)
        if is_fatal and not is_told:
            raise error
        return f"Error: {type(error).__name__}: {error}"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(eventbus.UNMASKED.apply(value), ensure_ascii=False)


@attrs.frozen
class AgentResult:
    """`status` is "finished" or "max_iterations". `usage` includes nested agents, and is None if none was reported."""

    answer: Any = attrs.field(repr=False)
    usage: eventbus.TokenUsage | None
    status: str


class AgentExecutor:
    """Asks the model, runs the tools that it requests in parallel, and repeats until it answers.

    `output_parser` turns a reply's text into the answer, or into a `ToolRequest` or a list of them.
    `memory` is a list of messages: read at the start of a run, and extended only if it finishes.
    `confirm` gets the request for a tool marked `needs_confirmation`, and returns True, False or
    the reason for refusing.
    """

    def __init__(
        self,
        model: Model,
        tools: Iterable[Callable[..., Any]] = (),
        *,
        name: str = "agent",
        instructions: str | None = None,
        max_iterations: int = 10,
        break_if_error: bool = False,
        output_parser: Callable[[str], Any] | None = None,
        memory: MutableSequence[eventbus.Message] | None = None,
        cancellation_token: eventbus.CancellationToken | None = None,
        confirm: Callable[[eventbus.ToolRequest], bool | str | Awaitable[bool | str]] | None = None,
    ) -> None:
        if max_iterations < 1:
            raise ValueError("max_iterations must be at least 1")
        by_name: dict[str, FunctionTool] = {}
        for tool in map(FunctionTool, tools):
            if by_name.setdefault(tool.tool.name, tool) is not tool:
                raise ValueError(f"two tools are named {tool.tool.name!r}")
            if tool.needs_confirmation and confirm is None:
                raise ValueError(f"the tool {tool.tool.name!r} needs confirmation, so pass confirm=")
        self.name = name
        self._memory = memory
        self._token = cancellation_token
        self._settings = _Setup(model, by_name, instructions, max_iterations, break_if_error, output_parser, confirm)

    async def run(self, question: str, *, conversation_id: str | None = None) -> AgentResult:
        """Answer a question. Raises `RunCancelled` if the token is cancelled, and what a guard raises."""
        usages: list[eventbus.TokenUsage] = []

        def add_usage(event: eventbus.EndSpanEvent) -> None:
            if (call := eventbus.paid_call(event)) and call.token_usage:
                usages.append(call.token_usage)

        # Tools in threads cannot be cancelled like tasks. This token stops them at their next call.
        stragglers = eventbus.CancellationToken()
        listeners = [stragglers, eventbus.GenericEventListener(eventbus.EndSpanEvent, add_usage)]
        with eventbus.register_event_listeners([*listeners, self._token] if self._token else listeners):
            try:
                answer, status = await self._interruptible(self._converse(question, conversation_id))
            except BaseException:
                stragglers.cancel("the agent's run has stopped")
                raise
        return AgentResult(answer, sum(usages, eventbus.TokenUsage()) if usages else None, status)

    def stream_events(
        self,
        question: str,
        event_classes: type[eventbus.Event] | Iterable[type[eventbus.Event]] | None = None,
        *,
        conversation_id: str | None = None,
        buffer_size: int = 64,
    ) -> eventbus.EventStream:
        """Run, and yield the events as they happen. The last one holds the `AgentResult`."""
        work = self.run(question, conversation_id=conversation_id)
        return eventbus.stream_events(work, event_classes, buffer_size=buffer_size)

    def as_tool(self, description: str | None = None) -> Callable[[str], Awaitable[Any]]:
        """Return a tool, named after this agent, with which another agent can ask it a question."""

        async def ask(question: str) -> Any:
            result = await self.run(question)
            if result.status != "finished":
                raise RuntimeError(f"the agent {self.name} stopped with the status {result.status}")
            return result.answer

        ask.__name__, ask.__doc__ = self.name, description or f"Ask the agent {self.name} a question."
        return ask

    async def _interruptible(self, work: Awaitable[tuple[Any, str]]) -> tuple[Any, str]:
        """The token refuses new calls by itself. Interrupting the one in flight takes a task's cancellation."""
        if self._token is None:
            return await work
        task = asyncio.ensure_future(work)
        watcher = asyncio.ensure_future(self._token.wait())
        watcher.add_done_callback(lambda _: task.cancel())
        try:
            return await task
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if not (caller and caller.cancelling()):
                self._token.raise_if_stopped()
            raise
        finally:
            watcher.cancel()

    async def _converse(self, question: str, conversation_id: str | None) -> tuple[Any, str]:
        outer = eventbus.get_current_span()
        is_nested = conversation_id is None and outer is not None and outer.conversation_id is not None
        history = list(self._memory or ())
        with (
            contextlib.nullcontext() if is_nested else eventbus.conversation_span(conversation_id) as conversation,
            eventbus.agent_span(self.name, {"question": question}) as agent,
        ):
            agent.record(
                eventbus.ConversationCreatedEvent,
                conversational_component=eventbus.ConversationalComponent(self.name, type="agent"),
                inputs={"question": question},
                messages=history,
                conversation_id=agent.span.conversation_id,
                nesting_level=len(agent.span.agent_path) - 1,
            )
            loop = Loop(self._settings, history)
            try:
                answer, status = await loop.run(question)
            finally:
                agent.set_messages(loop.added)
            agent.set_result(answer)
            for block in filter(None, (agent, conversation)):
                block.set_status(status)
        if self._memory is not None and status == "finished":
            self._memory.extend(loop.added)
        return answer, status
