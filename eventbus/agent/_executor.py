"""The agent's settings, and what surrounds one run: its spans, its usage and its cancellation."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, MutableSequence
from typing import Any

import attrs

import eventbus
from eventbus import CancellationToken, Event, Message, TokenUsage, ToolRequest
from eventbus.agent._loop import Loop, Model, Settings
from eventbus.agent._tools import FunctionTool


@attrs.frozen
class AgentResult:
    """`status` is "finished" or "max_iterations". `usage` includes nested agents, and is None if none was reported."""

    answer: Any = attrs.field(repr=False)
    usage: TokenUsage | None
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
        memory: MutableSequence[Message] | None = None,
        cancellation_token: CancellationToken | None = None,
        confirm: Callable[[ToolRequest], bool | str | Awaitable[bool | str]] | None = None,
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
        self._settings = Settings(model, by_name, instructions, max_iterations, break_if_error, output_parser, confirm)

    async def run(self, question: str, *, conversation_id: str | None = None) -> AgentResult:
        """Answer a question. Raises `RunCancelled` if the token is cancelled, and what a guard raises."""
        usages: list[TokenUsage] = []

        def add_usage(event: eventbus.EndSpanEvent) -> None:
            if (call := eventbus.paid_call(event)) and call.token_usage:
                usages.append(call.token_usage)

        # Tools in threads cannot be cancelled like tasks. This token stops them at their next call.
        stragglers = CancellationToken()
        listeners = [stragglers, eventbus.GenericEventListener(eventbus.EndSpanEvent, add_usage)]
        with eventbus.register_event_listeners([*listeners, self._token] if self._token else listeners):
            try:
                answer, status = await self._interruptible(self._converse(question, conversation_id))
            except BaseException:
                stragglers.cancel("the agent's run has stopped")
                raise
        return AgentResult(answer, sum(usages, TokenUsage()) if usages else None, status)

    def stream_events(
        self,
        question: str,
        event_classes: type[Event] | Iterable[type[Event]] | None = None,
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
