"""An Agents SDK run: its agents, turns, handoffs, guardrails and approvals."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import eventbus
from eventbus import AgentExecutionState, RunSpanBlock, RunStopped, StepResult, record_event
from eventbus._support.log import private_field
from eventbus._support.patches import holding
from eventbus.adapters import contained, field_at, refusals_unwrapped
from eventbus.integrations._frameworks import runs_tools
from eventbus.integrations.openai_agents._tools import note_pause, request_in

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
                reason = (
                    None if is_approved else context.get_rejection_message(tool_name, call_id, existing_pending=item)
                )
                answer.set_result(reason or is_approved)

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
