"""The reference loop: ask the model, run the tools that it names, and ask again."""

import asyncio
import functools
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import eventbus
from eventbus import (
    UNMASKED,
    AgentExecutionState,
    LlmCompletion,
    LlmModel,
    Message,
    Prompt,
    TokenUsage,
    ToolRequest,
    ToolResult,
    arecord_event,
)
from eventbus._core.errors import ToolAnswer, ToolDenied
from eventbus._formats.writing import ScriptItem, pieces_of, scripted_completion
from eventbus.agent._tools import FunctionTool, allow, call, normalize


class Model(Protocol):
    """The agent opens the LLM span, so a model records no events itself."""

    @property
    def llm(self) -> LlmModel: ...

    async def generate(self, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
        """Return the reply, passing its text to `on_chunk` as it arrives. Let `on_chunk`'s errors through."""


class ScriptedModel:
    """Gives its replies in order: text, tool requests, a whole completion, or an exception to raise.

    A reply may also be a function from the prompt to one of those. `usage` is reported for each
    reply that is not a whole completion.
    """

    def __init__(
        self,
        replies: Iterable[ScriptItem],
        *,
        usage: TokenUsage | None = None,
        model_id: str = "scripted",
    ) -> None:
        self.llm = LlmModel(model_id)
        self._replies = iter([replies] if isinstance(replies, str) else replies)
        self._usage = usage

    async def generate(self, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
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


class Settings(NamedTuple):
    model: Model
    tools: dict[str, FunctionTool]
    instructions: str | None
    max_iterations: int
    break_if_error: bool
    output_parser: Callable[[str], Any] | None
    confirm: Callable[[ToolRequest], Any] | None


class _Decision(NamedTuple):
    requests: tuple[ToolRequest, ...] = ()
    is_final: bool = False
    answer: Any = None


class Loop:
    def __init__(self, settings: Settings, history: list[Message]) -> None:
        self.added: list[Message] = []
        self._settings = settings
        self._tools = [each.tool for each in settings.tools.values()]
        self._earlier = [Message(settings.instructions, "system"), *history] if settings.instructions else history

    async def run(self, question: str) -> tuple[Any, str]:
        await self._add(Message(question))
        for iteration in range(self._settings.max_iterations):
            state = AgentExecutionState(iteration, current_retrieved_tools=[tool.name for tool in self._tools])
            await arecord_event(eventbus.AgentExecutionIterationStartedEvent(execution_state=state))
            await arecord_event(eventbus.AgentNextActionDecisionStartEvent(execution_state=state))
            decision = await self._decide(await self._ask_model())
            decided = state._with(tool_call_queue=decision.requests)
            await arecord_event(
                eventbus.AgentDecidedNextActionEvent(should_yield=decision.is_final, execution_state=decided)
            )
            await self._call_tools(decision.requests)
            await arecord_event(eventbus.AgentExecutionIterationFinishedEvent(execution_state=state))
            if decision.is_final:
                return decision.answer, "finished"
        return None, "max_iterations"

    async def _add(self, message: Message, *, streamed: bool = False) -> None:
        self.added.append(message)
        await arecord_event(eventbus.ConversationMessageAddedEvent(message=message, streamed=streamed))

    async def _ask_model(self) -> Message:
        prompt = eventbus.Prompt([*self._earlier, *self.added], self._tools)
        is_streamed = False

        def on_chunk(text: str) -> None:
            nonlocal is_streamed
            if not is_streamed:
                block.record(eventbus.ConversationMessageStreamStartedEvent, message=Message("", "assistant"))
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

    async def _decide(self, reply: Message) -> _Decision:
        parsed: Any = list(reply.tool_requests) or str(reply)
        if self._settings.output_parser and not reply.tool_requests:
            try:
                parsed = self._settings.output_parser(str(reply))
            except Exception as error:
                await arecord_event(eventbus.LlmOutputParseErrorEvent(text=str(reply), exception=error))
                await self._add(Message(self._as_feedback(error)))
                return _Decision()
        await arecord_event(eventbus.LlmOutputParsedEvent(output=parsed))
        requests = parsed if isinstance(parsed, list) else [parsed]
        if not requests or not all(isinstance(request, ToolRequest) for request in requests):
            return _Decision(is_final=True, answer=parsed)
        # Providers accept a tool's result only after a message that asked for it.
        self.added[-1] = Message(reply.content, reply.role, requests, extra=reply.extra)
        return _Decision(tuple(requests))

    async def _call_tools(self, requests: tuple[ToolRequest, ...]) -> None:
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
            await self._add(Message(text, "tool", tool_result=ToolResult(text, request.tool_request_id)))

    async def _call_tool(self, request: ToolRequest) -> str:
        """Return what the model is told."""
        tool = self._settings.tools.get(normalize(request.name))
        if tool is None:
            await arecord_event(eventbus.ToolNotFoundEvent(tool_request=request))
            known = ", ".join(self._settings.tools) or "none"
            return self._as_feedback(LookupError(f"there is no tool {request.name!r}; the tools are: {known}"))
        try:
            function = tool.prepare(request)
        except ValueError as error:
            await arecord_event(eventbus.LlmOutputParseErrorEvent(text=_as_text(request.args), exception=error))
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
        if not is_told and (
            self._settings.break_if_error or isinstance(error, eventbus.RunStopped | eventbus.RunInterrupted)
        ):
            raise error
        return f"Error: {type(error).__name__}: {error}"


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(UNMASKED.apply(value), ensure_ascii=False)
