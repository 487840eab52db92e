"""An Agents SDK run: its tools, agents, turns, handoffs, guardrails and approvals."""

import contextlib
import copy
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import eventbus
from eventbus import (
    AgentExecutionState,
    RunSpanBlock,
    RunStopped,
    StepResult,
    ToolNotFoundEvent,
    ToolRequest,
    ToolSpanBlock,
    record_event,
    tool_span,
)
from eventbus._formats.responses import responses_tool_request
from eventbus._support.log import private_field
from eventbus._support.patches import Function, holding
from eventbus.adapters import (
    AwaitedStarts,
    ToolAnswer,
    contained,
    deferrable,
    denial_in,
    field_at,
    refusal_in,
    refusals_unwrapped,
    tool_request,
)
from eventbus.integrations._frameworks import runs_tools
from eventbus.integrations.openai_agents._models import tool_of

_tool_call: ContextVar["ToolCall | None"] = ContextVar("eventbus.agents_tool", default=None)


def request_in(item: object, name: str | None) -> ToolRequest:
    """The call in a reply's item. A built-in tool's arguments are its action."""
    request = responses_tool_request(item)
    action = request.args.get("action") or request.args.get("operation")
    is_built_in = isinstance(action, Mapping) and not field_at(item, "arguments")
    return ToolRequest(name or request.name, action if is_built_in else request.args, request.tool_request_id)  # type: ignore[arg-type]


class ToolCall:
    block: ToolSpanBlock | None = None
    #: What the SDK caught.
    error: BaseException | None = None

    def start(self, tool: Any, request: ToolRequest) -> tuple[ToolSpanBlock, AwaitedStarts]:
        """The tool must not run until its guards have been awaited."""
        with AwaitedStarts() as starts:
            self.block = deferrable(tool_span(tool_of(tool), request)).start()
        self.block.make_current()
        return self.block, starts


@contextlib.contextmanager
def _calling() -> Iterator[ToolCall]:
    try:
        with holding(_tool_call, call := ToolCall()), refusals_unwrapped():
            yield call
    except BaseException as error:
        call.error = error
        raise
    finally:
        block, failure, call.block, call.error = call.block, call.error, None, None
        if block:
            block.end(failure)


def finding(*, response: Any, all_tools: Any, handoffs: Any, **details: Any) -> Iterator[Any]:
    """Around the matching of a reply's calls to tools. One with no match is an error, or is shown to the model."""

    def report(items: Iterable[Any]) -> None:
        for item in items:
            record_event(ToolNotFoundEvent(tool_request=responses_tool_request(item)))

    try:
        yield lambda found: report(each.tool_call for each in field_at(found, "function_tools_not_found") or ())
    except Exception:
        names = {tool.name for tool in all_tools} | {handoff.tool_name for handoff in handoffs}
        calls = [item for item in response.output if field_at(item, "type") == "function_call"]
        report(call for call in calls if field_at(call, "name") not in names)
        raise


async def invoking(
    result_class: Any, original: Function, /, *, function_tool: Any, context: Any, arguments: Any, **details: Any
) -> Any:
    """Around the call of a function tool, which may be an MCP server's."""
    invoke = functools.partial(original, context=context, arguments=arguments, **details)
    try:
        with _calling() as call:
            try:
                request = tool_request(function_tool.name, arguments, context.tool_call_id)
                block, starts = call.start(function_tool, request)
                await starts.wait()
            except ToolAnswer as answer:
                if not answer.stands_in:
                    raise
                return await invoke(function_tool=_answered_by(answer, function_tool))
            result = await invoke(function_tool=function_tool)
            block.set_result(result.output)
            if result.is_sdk_generated_error:  # a timeout, say
                block.set_outcome("error")
            return result
    except Exception as error:
        if not (denial := denial_in(error)):
            raise
        # The tool's own function for errors is passed over, as by default it keeps the reason from the model.
        return result_class(f"Error: {denial}", is_sdk_generated_error=True)


def _answered_by(answer: ToolAnswer, function_tool: Any) -> Any:
    """A copy of the tool that gives the answer, and handles an error as the tool does."""

    async def give(context: Any, arguments: str) -> Any:
        return answer.give()

    tool = copy.copy(function_tool)
    if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):
        tool.on_invoke_tool = copy.copy(tool.on_invoke_tool)
        tool.on_invoke_tool._invoke_tool_impl = give
    else:
        tool.on_invoke_tool = give
    return tool


def failing(message: object = None, error: Any = None, *args: Any, **details: Any) -> Iterator[None]:
    """Around the SDK's handling of an error that it has caught. A refusal is raised again."""
    if isinstance(error, Exception) and refusal_in(error):
        raise error
    if call := _tool_call.get():
        call.error = error
    yield None


def note_pause() -> None:
    """An agent that runs as a tool waits for an approval."""
    if (call := _tool_call.get()) and call.block:
        call.block.set_outcome("interrupted")


class _Hooks:
    """Stands in for the run's hooks, which alone are told when a shell, say, has been approved and starts."""

    def __init__(self, hooks: Any, call: ToolCall, item: Any) -> None:
        self._hooks, self._call, self._item = hooks, call, item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    # These are not async, so that they run in the tool's context and not in a task of their own.
    def on_tool_start(self, context: Any, agent: Any, tool: Any) -> Any:
        _, starts = self._call.start(tool, request_in(self._item, tool.name))

        async def once_allowed() -> None:
            await starts.wait()
            await self._hooks.on_tool_start(context, agent, tool)

        return once_allowed()

    def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> Any:
        if self._call.block:
            self._call.block.set_result(result)
        return self._hooks.on_tool_end(context, agent, tool, result)


async def built_in(actions: Any, original: Function, action: Any, /, **kwargs: Any) -> Any:
    """Around the action that runs a shell, computer, patch or custom tool. `actions` is the SDK's module of those."""
    if "hooks" not in kwargs:
        return await original(action, **kwargs)
    item = field_at(kwargs.get("call") or kwargs.get("action"), "tool_call")
    try:
        with _calling() as call:
            return await original(action, **kwargs | {"hooks": _Hooks(kwargs["hooks"], call, item)})
    except Exception as error:
        denial = denial_in(error)
        if not (told := denial and _rejection(actions, action, kwargs["agent"], item, f"Error: {denial}")):
            raise
        return told


def _rejection(actions: Any, action: Any, agent: Any, item: Any, text: str) -> Any:
    """What the SDK tells the model when a person rejects the call. None for a tool whose output cannot be an error."""
    call_id, details = field_at(item, "call_id"), {"tool_call": item, "rejection_message": text}
    if action is actions.ShellAction:
        return actions.shell_rejection_item(agent, call_id, **details)
    if action is actions.ApplyPatchAction:
        return actions.apply_patch_rejection_item(agent, call_id, **details)
    if action is actions.CustomToolAction:
        raw_item = action._raw_tool_output_item(call_id, text, tool_call=item)
        return action._tool_output_item(agent, call_id, text, raw_item=raw_item)
    return None


_current: ContextVar["AgentsRun | None"] = ContextVar("eventbus.agents_run", default=None)


class AgentsRun:
    """After a handoff, the new agent's span is inside the old one's, so that a run is one tree."""

    def __init__(self) -> None:
        self.blocks: list[RunSpanBlock] = []
        self.agent: Any = None
        self.turns = 0
        self.refusal: RunStopped | None = None
        #: The approvals that a resumed run waited for, by the call's id.
        self.questions: dict[str, Any] = {}

    def enter(self, agent: Any, inputs: object = None) -> None:
        """Make this agent's span current. The SDK moves between tasks, so each part of a run does this."""
        if self.refusal:
            raise self.refusal
        if agent is not self.agent:
            parent = self.blocks[-1].span if self.blocks else None
            self.blocks.append(eventbus.agent_span(agent.name, inputs, parent=parent).start())
            self.agent = agent
            runs_tools(self.blocks[-1].span)
        if eventbus.get_current_span() is not self.blocks[-1].span:
            self.blocks[-1].make_current()

    def take(self, result: Any) -> None:
        for block in self.blocks:
            block.set_result(result.final_output)
            if result.interruptions:
                block.set_outcome("interrupted")
                block.set_status("waiting_for_approval")
        for item in result.interruptions:
            note_pause()
            if self.blocks and item.agent is self.agent:  # else it is a nested run's, which has told of it
                question = _confirmation(item, parent=self.blocks[-1].span)
                question.set_outcome("interrupted")
                with contextlib.suppress(RunStopped):  # the caller must get the state to resume from
                    question.start().end()

    def end(self, error: BaseException | None) -> None:
        blocks, self.blocks, self.agent, self.refusal, self.questions = self.blocks, [], None, None, {}
        with contextlib.ExitStack() as ends:
            for block in blocks:
                ends.callback(block.end, error)


def current_run() -> AgentsRun | None:
    run = _current.get()
    return run if run and (run.blocks or run.refusal) else None


@contextlib.contextmanager
def _observing(agent: Any, inputs: Any, state: Any) -> Iterator[AgentsRun]:
    run = AgentsRun()
    try:
        try:
            resumed = state and private_field(state, "_current_agent", "a resumed run is named for its first agent")
            run.enter(resumed or agent, inputs)
        except RunStopped as refusal:
            run.refusal = refusal  # raised at its first turn: a stream hangs if its loop never runs
        with holding(_current, run), refusals_unwrapped():
            yield run
    except BaseException as error:
        run.end(error)
        raise
    run.end(None)


def running(runner: Any, starting_agent: Any, input: Any, **options: Any) -> Iterator[Any]:
    state = input if hasattr(input, "get_interruptions") else None
    with _observing(starting_agent, None if state else input, state) as run:
        if run.refusal:
            raise run.refusal
        yield run.take


def streaming(*, starting_agent: Any, starting_input: Any, streamed_result: Any, **details: Any) -> Iterator[None]:
    with _observing(starting_agent, starting_input, details.get("run_state")) as run:
        yield None
        run.take(streamed_result)
        run.end(_failure_of(streamed_result))


def _failure_of(result: Any) -> Any:
    """A stream's loop returns normally after some failures, and leaves it to the reader to raise them."""
    stored = private_field(result, "_stored_exception", "a streamed run that fails may be recorded as finished")
    if stored or result.final_output is not None or result.interruptions:
        return stored
    mode = private_field(result, "_cancel_mode", "a streamed run that is cancelled may be recorded as finished")
    if mode in ("immediate", "after_turn"):
        return GeneratorExit()
    if result.max_turns is not None and result.current_turn > result.max_turns:
        return sys.modules["agents"].MaxTurnsExceeded(f"the run took more than {result.max_turns} turns")
    return None


def taking_turn(streamed_result: Any = None, bindings: Any = None, *args: Any, **details: Any) -> Iterator[None]:
    run: Any = current_run()
    run.enter(bindings.public_agent)
    run.turns += 1
    state = AgentExecutionState(run.turns)
    record_event(eventbus.AgentExecutionIterationStartedEvent(execution_state=state))
    try:
        with refusals_unwrapped():
            yield None
    finally:
        record_event(eventbus.AgentExecutionIterationFinishedEvent(execution_state=state))


def resuming(*, bindings: Any, run_state: Any, **details: Any) -> Iterator[None]:
    run: Any = current_run()
    run.enter(bindings.public_agent)
    with contained("the approvals of an Agents SDK run"):
        run.questions = {item.call_id: item for item in run_state.get_interruptions() if item.agent is run.agent}
    with refusals_unwrapped():
        yield None


def checking_approval(context: Any, tool_name: Any, call_id: Any, **details: Any) -> Iterator[Any]:
    """An approval's answer is recorded when the run reads it, as it may have been given in another process."""
    run: Any = current_run()

    def take(is_approved: bool | None) -> None:
        if is_approved is not None and (item := run.questions.pop(call_id, None)):
            with _confirmation(item) as answer:
                verdict = is_approved or context.get_rejection_message(tool_name, call_id, existing_pending=item)
                answer.set_result(verdict or False)

    yield take


def _confirmation(item: Any, **options: Any) -> eventbus.SpanBlock:
    request = request_in(item.raw_item, item.name)
    return eventbus.tool_confirmation_span(request.name, request, **options)


def handing_off(*, public_agent: Any, run_handoffs: Any, **details: Any) -> Iterator[Any]:
    with eventbus.step_span("handoff", {"from": public_agent.name}) as block, refusals_unwrapped():

        def take(result: Any) -> None:
            name = field_at(result, "next_step", "new_agent", "name")
            block.set_result(StepResult({"to": name}, name, "handoff"))
            if name is None:  # the model is shown why
                block.set_outcome("error")

        yield take


def guarding(kind: str, guardrail: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    run: Any = current_run()
    # A handoff's input is checked before the new agent's first turn.
    run.enter((args[0] if args else kwargs["agent"]) if kind == "input_guardrail" else run.agent)
    with eventbus.step_span(guardrail.get_name()) as block, refusals_unwrapped():

        def take(result: Any) -> None:
            verdict = field_at(result, "output") or result
            behavior = field_at(verdict, "behavior", "type") or "allow"
            is_tripped = field_at(verdict, "tripwire_triggered") or behavior != "allow"
            outputs = {"output_info": field_at(verdict, "output_info")}
            block.set_result(StepResult(outputs, "tripped" if is_tripped else "passed", kind))

        yield take
