"""What is particular to the OpenAI Agents SDK."""

import asyncio
import contextlib
import json
import sys

import pytest

import eventbus as bus
from eventbus._support import log
from eventbus.listeners import Budget, BudgetExceeded, ToolPolicy
from tests.adapters.driver import ANSWER, CITY, QUESTION, WEATHER, lookup
from tests.adapters.drivers.openai_agents import Responses, StreamedChat
from tests.adapters.run import Run
from tests.ledger import Reply

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def agents():
    return pytest.importorskip("agents")


@pytest.fixture
def driver(agents, nothing_logged):
    with contextlib.closing(Responses()) as driver, bus.instrument(libraries=["openai-agents"]):
        yield driver


@pytest.fixture
def agent(driver, ledger):
    return lambda name, **options: driver.agent(ledger.url, name, **options)


@pytest.fixture(params=["run", "run_streamed"])
def go(request, agents, driver):
    async def streamed(*args, **options):
        result = agents.Runner.run_streamed(*args, **options)
        async for _ in result.stream_events():
            pass
        return result

    start = agents.Runner.run if request.param == "run" else streamed
    return lambda agent, given=QUESTION, **options: driver.wait_for(start(agent, given, **options))


def in_turn(*replies):
    waiting = list(replies)
    return lambda request: waiting.pop(0)


def calls(name, **args):
    return Reply(tool_calls=[(name, args)])


def steps(run):
    ends = run.of(bus.StepInvocationResultEvent)
    return [(end.step_result.step_type, end.step_result.branch_name, end.span.agent_path) for end in ends]


def agent_ends(run):
    return [(end.span.name, end.outcome) for end in run.of(bus.AgentExecutionFinishedEvent)]


def test_a_handoff_is_a_step_and_the_new_agent_is_in_the_same_trace(agents, agent, go, ledger):
    ledger.script = in_turn(calls("transfer_to_billing"), calls("lookup", city=CITY), ANSWER)
    with Run().listening() as run:
        go(agent("triage", handoffs=[agent("billing", tools=[agents.function_tool(lookup)])]))

    both = ("triage", "billing")
    assert steps(run) == [("handoff", "billing", ("triage",))]
    assert [start.span.agent_path for start in run.of(bus.LlmGenerationRequestEvent)] == [("triage",), both, both]
    assert [tool.name for tool in run.of(bus.LlmGenerationRequestEvent)[0].prompt.tools] == ["transfer_to_billing"]
    assert [end.output for end in run.of(bus.AgentExecutionFinishedEvent)] == [ANSWER, ANSWER]
    assert [event.execution_state.curr_iter for event in run.of(bus.AgentExecutionIterationStartedEvent)] == [1, 2, 3]
    [asked] = run.of(bus.LlmGenerationResponseEvent)[1].completion.message.tool_requests
    assert [start.tool_request for start in run.of(bus.ToolExecutionStartEvent)] == [asked]
    assert (len({event.span.trace_id for event in run.events}), run.totals) == (1, ledger.totals)


@pytest.mark.parametrize("tripping", [None, "input", "output"])
def test_guardrails_are_steps_and_a_tripwire_fails_the_run(agents, agent, go, ledger, tripping):
    def check(kind):
        async def guardrail(context, agent, value):
            await asyncio.sleep(0.01)
            return agents.GuardrailFunctionOutput({"kind": kind}, tripwire_triggered=kind == tripping)

        return guardrail

    ledger.script = lambda request: Reply(delay=0.1 if tripping == "input" else 0)
    before, after = agents.InputGuardrail(check("input"), "polite"), agents.OutputGuardrail(check("output"))
    expected = pytest.raises(agents.AgentsException) if tripping else contextlib.nullcontext()
    with Run().listening() as run, expected as caught:
        go(agent("clerk", input_guardrails=[before], output_guardrails=[after]))

    kinds = ["input"] if tripping == "input" else ["input", "output"]
    assert steps(run) == [
        (f"{kind}_guardrail", "tripped" if kind == tripping else "passed", ("clerk",)) for kind in kinds
    ]
    assert run.of(bus.StepInvocationStartEvent)[0].step.name == "polite"
    [end] = run.of(bus.AgentExecutionFinishedEvent)
    assert (end.outcome, type(end.exception)) == (("error", caught.type) if tripping else ("ok", type(None)))
    run.assert_each_span_ended_once()


def test_a_tool_that_its_guardrail_rejects_never_starts(agents, agent, go, ledger):
    ledger.script = in_turn(calls("lookup", city=CITY), ANSWER)
    check = agents.ToolInputGuardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("no"))
    with Run().listening() as run:
        go(agent("clerk", tools=[agents.function_tool(lookup, tool_input_guardrails=[check])]))

    assert (steps(run), run.stats.tool_calls.total) == ([("tool_input_guardrail", "tripped", ("clerk",))], 0)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("is_approved", [True, False])
def test_an_approval_interrupts_the_run_and_its_answer_is_told_on_resuming(
    agents, agent, go, driver, ledger, is_approved, is_nested
):
    top = agent("clerk", tools=[agents.function_tool(lookup, needs_approval=True)])
    script = [calls("lookup", city=CITY), ANSWER]
    if is_nested:
        top, script = agent("boss", tools=[top.as_tool("ask", "Asks.")]), [calls("ask", input="x"), *script, ANSWER]
    ledger.script = in_turn(*script)
    with Run().listening() as first:
        paused = go(top)
    state = driver.wait_for(agents.RunState.from_string(top, paused.to_state().to_string()))
    [item] = state.get_interruptions()
    state.approve(item) if is_approved else state.reject(item, rejection_message="too dear")
    with Run().listening() as second:
        assert go(top, state).final_output == ANSWER

    [question], [answer] = (run.of(bus.ToolConfirmationRequestEndEvent) for run in (first, second))
    assert (question.outcome, question.tool_request.confirmed) == ("interrupted", None)
    assert question.tool_request.args == {"city": CITY}
    assert {end.outcome for end in first.of(bus.EndSpanEvent) if not bus.paid_call(end)} == {"interrupted"}
    assert first.of(bus.AgentExecutionFinishedEvent)[-1].execution_status == "waiting_for_approval"
    request = answer.tool_request
    assert (request.tool_request_id, request.confirmed) == (question.tool_request.tool_request_id, is_approved)
    assert request.rejection_reason == (None if is_approved else "too dear")
    assert [end.tool_result.content for end in second.lookups(bus.ToolExecutionResultEvent)] == [WEATHER] * is_approved
    assert tuple(map(sum, zip(first.totals, second.totals, strict=True))) == ledger.totals


@pytest.mark.parametrize("is_disabled", [False, True])
def test_its_own_tracing_is_unchanged_and_not_needed(agents, driver, ledger, is_disabled):
    kinds = []

    class Collector(agents.TracingProcessor):
        on_trace_start = on_trace_end = on_span_start = shutdown = force_flush = lambda *args: None

        def on_span_end(self, span):
            kinds.append(span.span_data.type)

    def trace():
        config = agents.RunConfig(tracing_disabled=is_disabled)
        driver.wait_for(agents.Runner.run(driver.planner(ledger.url, lookup), QUESTION, run_config=config))
        return [kinds.pop(0) for _ in kinds.copy()]

    ledger.script = driver.story
    agents.set_trace_processors([Collector()])  # in place of the one that uploads
    agents.set_tracing_disabled(False)
    try:
        unheard = trace()
        with Run().listening() as run:
            assert trace() == unheard
    finally:
        agents.set_tracing_disabled(True)
        agents.set_trace_processors([])

    assert ("function" in unheard) is not is_disabled
    assert (agent_ends(run), run.stats.tool_calls.total) == ([("researcher", "ok"), ("planner", "ok")], 2)


def test_run_sync_is_observed(agents, driver, ledger):
    ledger.script = driver.story
    with Run().listening() as run, bus.ThreadPoolExecutor() as pool:  # it leaves an event loop on its thread
        pool.submit(agents.Runner.run_sync, Responses().planner(ledger.url, lookup), QUESTION).result()

    assert run.totals == ledger.totals == (4, 40, 400)


def test_a_run_that_is_refused_at_its_start_raises_and_sends_nothing(agent, go, ledger):
    with Run().listening(Budget(tokens=0)) as run, pytest.raises(BudgetExceeded):
        go(agent("clerk"))

    assert ([end.refused for end in run.of(bus.EndSpanEvent)], ledger.requests) == ([True], [])


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_retry_policy_retries_an_error_and_not_a_refusal(agents, agent, go, ledger, timeout):
    asked = []
    retry = agents.ModelRetrySettings(5, {"initial_delay": 0}, lambda context: asked.append(context.error) or True)
    ledger.script = lambda request: Reply(status=400)
    with Run().listening(Budget(llm_calls=2)) as run, pytest.raises(BudgetExceeded):
        go(agent("clerk", model_settings=agents.ModelSettings(retry=retry, timeout=timeout)))

    assert (len(asked), run.outcomes(bus.LlmGenerationResponseEvent)) == (2, ["error", "error", "cancelled"])


@pytest.mark.parametrize("is_shown_to_the_model", [True, False])
def test_a_failing_tool_ends_with_its_own_exception(agents, agent, go, ledger, is_shown_to_the_model):
    def fail() -> str:
        raise LookupError

    ledger.script = in_turn(calls("fail"), ANSWER)
    tool = agents.function_tool(fail, **({} if is_shown_to_the_model else {"failure_error_function": None}))
    with Run().listening() as run, contextlib.suppress(agents.UserError):
        go(agent("clerk", tools=[tool]))

    assert [type(end.exception) for end in run.of(bus.ToolExecutionResultEvent)] == [LookupError]
    assert agent_ends(run) == [("clerk", "ok" if is_shown_to_the_model else "error")]


def test_a_tool_that_times_out_ends_as_an_error(agents, agent, go, ledger):
    async def hang() -> str:
        await asyncio.sleep(60)

    ledger.script = in_turn(calls("hang"), ANSWER)
    with Run().listening() as run:
        go(agent("clerk", tools=[agents.function_tool(hang, timeout=0.01)]))

    assert (run.outcomes(bus.ToolExecutionResultEvent), agent_ends(run)) == (["error"], [("clerk", "ok")])


def test_too_many_turns_fail_the_run(agents, agent, go, ledger):
    ledger.script = lambda request: calls("lookup", city=CITY)
    with Run().listening() as run, pytest.raises(agents.MaxTurnsExceeded):
        go(agent("clerk", tools=[agents.function_tool(lookup)]), max_turns=2)

    assert [type(end.exception) for end in run.of(bus.AgentExecutionFinishedEvent)] == [agents.MaxTurnsExceeded]


@pytest.mark.parametrize("behaviour", ["raise_error", "return_error_to_model"])
def test_an_unknown_tool_is_reported(agents, agent, go, ledger, behaviour):
    ledger.script = in_turn(calls("invented"), ANSWER)
    with Run().listening() as run, contextlib.suppress(agents.ModelBehaviorError):
        go(agent("clerk"), run_config=agents.RunConfig(tool_not_found_behavior=behaviour))

    assert [event.tool_request.name for event in run.of(bus.ToolNotFoundEvent)] == ["invented"]


@pytest.mark.parametrize("how", ["ok", "error", "refused"])
def test_a_model_of_ones_own_and_a_shell_tool_are_observed(agents, driver, how):
    from openai.types import responses

    action = {"commands": ["date"]}
    shell = {"type": "shell_call", "id": "i", "call_id": "c1", "action": action, "status": "completed"}
    text = responses.ResponseOutputText(type="output_text", text=ANSWER, annotations=[])
    done = responses.ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[text])
    outputs = [responses.ResponseFunctionShellToolCall(**shell), done]

    class Scripted(agents.Model):
        stream_response = None

        async def get_response(self, *args, **kwargs):
            return agents.ModelResponse([outputs.pop(0)], agents.Usage(1, input_tokens=3, output_tokens=4), None)

    def execute(request):
        if how == "error":
            raise OSError
        return bus.get_current_span().name

    clerk = agents.Agent("clerk", model=Scripted(), tools=[agents.ShellTool(executor=execute)])
    expected = pytest.raises(BudgetExceeded) if how == "refused" else contextlib.nullcontext()
    with Run().listening(Budget(tool_calls=0 if how == "refused" else 1)) as run, expected:
        driver.wait_for(agents.Runner.run(clerk, QUESTION))

    [start], [end] = run.of(bus.ToolExecutionStartEvent), run.of(bus.ToolExecutionResultEvent)
    assert start.tool_request == bus.ToolRequest("shell", action, "c1")
    assert (end.outcome, end.tool_result.content == "shell") == (how.replace("refused", "cancelled"), how == "ok")
    assert run.totals == ((1, 3, 4) if how == "refused" else (2, 6, 8))


def test_a_reply_with_no_usage_is_a_gap_and_not_zero(agents, driver, ledger):
    with contextlib.closing(StreamedChat()) as chat, Run().listening() as run:
        clerk = chat.agent(ledger.url, "clerk", model_settings=agents.ModelSettings(include_usage=False))
        chat.planner = lambda url, lookup: clerk
        chat.tell(ledger.url)

    assert (run.stats.calls_missing_usage, run.of(bus.LlmGenerationResponseEvent)[0].completion.token_usage) == (
        1,
        None,
    )


def test_a_real_model_is_billed_as_the_sdk_counts(agents, driver, llm_url):
    clerk = StreamedChat.model(driver, llm_url)
    settings = agents.ModelSettings(max_tokens=8, temperature=0)
    with Run().listening() as run:
        result = driver.wait_for(agents.Runner.run(agents.Agent("clerk", model=clerk, model_settings=settings), "Hi."))

    usage = result.context_wrapper.usage
    assert run.totals == (1, usage.input_tokens, usage.output_tokens) > (1, 0, 0)


def test_a_hosted_search_is_counted(agent, go, searching):
    with Run().listening() as run:
        go(agent("clerk"))

    assert (run.stats.usage.details, run.stats.tool_calls.total) == (searching, 0)


def test_a_denied_shell_command_does_not_run_and_the_model_is_told(agents, driver):
    from openai.types import responses

    async def approve(request):
        return "no shell today"

    call = {"type": "shell_call", "id": "i", "call_id": "c1", "action": {"commands": ["date"]}, "status": "completed"}
    patch = {"type": "apply_patch_call", "id": "p", "call_id": "c2", "status": "completed"}
    calls = [
        responses.ResponseFunctionShellToolCall(**call),
        responses.ResponseApplyPatchToolCall(**patch, operation={"type": "delete_file", "path": "a"}),
        responses.ResponseCustomToolCall(type="custom_tool_call", call_id="c3", name="sql", input="drop"),
    ]
    text = responses.ResponseOutputText(type="output_text", text=ANSWER, annotations=[])
    done = responses.ResponseOutputMessage(id="m", type="message", role="assistant", status="completed", content=[text])
    outputs, inputs = [calls, [done]], []

    class Scripted(agents.Model):
        stream_response = None

        async def get_response(self, system_instructions, input, *args, **kwargs):
            inputs.append(json.dumps(input))
            return agents.ModelResponse(outputs.pop(0), agents.Usage(1), None)

    tools = [
        agents.ShellTool(executor=pytest.fail),
        agents.ApplyPatchTool(editor=object()),
        agents.CustomTool("sql", "Runs SQL.", pytest.fail),
    ]
    with Run().listening(ToolPolicy(deny=["apply_patch", "sql"], confirm={"shell": approve})) as run:
        result = driver.wait_for(agents.Runner.run(agents.Agent("clerk", model=Scripted(), tools=tools), QUESTION))

    assert result.final_output == ANSWER
    assert all(told in inputs[-1] for told in ("no shell today", "apply_patch' was denied", "sql' was denied"))
    assert [end.refused for end in run.of(bus.ToolExecutionResultEvent)] == [True] * 3


def test_a_private_name_that_has_gone_is_logged_once(agents, ledger, monkeypatch, caplog):
    """The run's result has lost the name only as the adapter sees it, since the library itself still needs it."""

    def hidden_from_the_adapter(result, name):
        if name == "_stored_exception" and sys._getframe(1).f_globals["__name__"].startswith("eventbus"):
            raise AttributeError(name)
        return object.__getattribute__(result, name)

    monkeypatch.setattr(log, "_logged", {})
    monkeypatch.setattr(agents.RunResultStreaming, "__getattribute__", hidden_from_the_adapter, raising=False)
    with contextlib.closing(Responses()) as driver, bus.instrument(libraries=["openai-agents"]), Run().listening():
        assert driver.read(ledger.url) == driver.read(ledger.url) != []
    [message] = [record.getMessage() for record in caplog.records if record.name == "eventbus"]
    assert message.startswith("Could not find RunResultStreaming._stored_exception")
