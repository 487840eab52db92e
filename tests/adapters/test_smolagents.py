"""What is particular to smolagents."""

import contextlib

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.driver import ANSWER, CITY, QUESTION, WEATHER, lookup
from tests.adapters.drivers.smolagents import Code, ToolCalling, lookup_tool, openai_model
from tests.adapters.run import Run
from tests.ledger import Reply

pytestmark = pytest.mark.timeout(300)
both_kinds = pytest.mark.parametrize("driver", [Code(), ToolCalling()], ids=["code", "tool-calling"])


@pytest.fixture(autouse=True)
def smolagents(nothing_logged):
    library = pytest.importorskip("smolagents")
    with bus.instrument(libraries=["smolagents"]):
        yield library


@pytest.fixture
def scripted(ledger):
    """Makes an agent with the tool `lookup`, whose model gives these replies in turn."""

    def make(driver, *replies, tools=(), **options):
        waiting = list(replies)
        ledger.script = lambda request: waiting.pop(0)
        return driver.agent(ledger.url, tools=[lookup_tool(lookup), *tools], **options)

    return make


def code(text):
    return Reply(f"<code>\n{text}\n</code>")


def steps(run):
    return [(end.step.name, end.outcome) for end in run.of(bus.StepInvocationResultEvent)]


def test_code_calls_the_real_tools_inside_its_step(scripted):
    program = "for city in 'ab':\n    lookup(city)\nfinal_answer(lookup({'city': 'c'}))"
    with Run().listening() as run:
        assert scripted(Code(), code(program)).run(QUESTION) == WEATHER

    starts, [step] = run.of(bus.ToolExecutionStartEvent), run.of(bus.StepInvocationResultEvent)
    assert [(start.tool.name, start.tool_request.args) for start in starts] == [("lookup", {"city": c}) for c in "abc"]
    assert {start.span.parent_span_id for start in starts} == {step.span.span_id}
    assert step.step_result == bus.StepResult({"output": WEATHER}, "final_answer", "action")
    assert [event.output for event in run.of(bus.LlmOutputParsedEvent)] == [{"code": program}]
    assert run.of(bus.AgentExecutionFinishedEvent)[0].output == WEATHER


def test_code_cannot_catch_a_refusal(scripted):
    program = "try:\n    lookup('a')\nexcept Exception:\n    pass\nfinal_answer('carried on')"
    with Run().listening(Budget(tool_calls=0)) as run, pytest.raises(BudgetExceeded) as caught:
        scripted(Code(), code(program)).run(QUESTION)

    assert [end.exception for end in run.of(bus.EndSpanEvent) if not bus.paid_call(end)] == [caught.value] * 3


def test_parallel_calls_keep_the_models_ids(scripted):
    driver = ToolCalling()
    several = Reply(tool_calls=[("lookup", {"city": city}) for city in ("Lima", "Oslo", "Lima")])
    with Run().listening() as run:
        scripted(driver, several, driver.answer(ANSWER)).run(QUESTION)

    asked = run.of(bus.LlmGenerationResponseEvent)[0].completion.message.tool_requests
    started = [start.tool_request for start in run.of(bus.ToolExecutionStartEvent)]
    assert sorted(started, key=lambda request: request.tool_request_id) == list(asked)
    assert [event.output["tool"] for event in run.of(bus.LlmOutputParsedEvent)] == ["lookup"] * 3 + ["final_answer"]


@both_kinds
def test_a_reply_that_cannot_be_parsed_fails_its_step_and_the_agent_goes_on(scripted, driver):
    with Run().listening() as run:
        assert scripted(driver, "I have no idea!", driver.answer(ANSWER)).run(QUESTION) == ANSWER

    [failure] = run.of(bus.LlmOutputParseErrorEvent)
    assert failure.text.startswith("I have no idea!")
    assert (steps(run), run.outcomes(bus.AgentExecutionFinishedEvent)) == (
        [("action", "error"), ("action", "ok")],
        ["ok"],
    )
    assert [event.execution_state.curr_iter for event in run.of(bus.AgentExecutionIterationFinishedEvent)] == [1, 2]


def test_an_unknown_tool_and_wrong_arguments_are_reported(scripted):
    driver = ToolCalling()
    with Run().listening() as run:
        scripted(driver, driver.call("invented"), driver.call("lookup", town="x"), driver.answer(ANSWER)).run(QUESTION)

    assert [event.tool_request.name for event in run.of(bus.ToolNotFoundEvent)] == ["invented"]
    assert ["town" in event.text for event in run.of(bus.LlmOutputParseErrorEvent)] == [True]
    assert run.stats.tool_calls.total == 0


@both_kinds
def test_a_managed_agent_is_a_tool_call_with_an_agent_inside(driver, ledger):
    ledger.script = driver.story
    with Run().listening() as run:
        driver.run(ledger.url, QUESTION, lookup)

    call, researcher = run.of(bus.ToolExecutionStartEvent)[1], run.of(bus.AgentExecutionStartedEvent)[1]
    assert (call.tool.name, list(call.tool_request.args)) == ("researcher", ["task"])
    assert researcher.span.parent_span_id == call.span.span_id


@both_kinds
@pytest.mark.parametrize("stream_outputs", [False, True])
def test_planning_and_the_answer_after_the_last_step_are_counted(scripted, driver, ledger, stream_outputs):
    options = {"planning_interval": 5, "max_steps": 1, "stream_outputs": stream_outputs}
    with Run().listening() as run:
        scripted(driver, "a plan", driver.call_lookup(CITY), "a guess", **options).run(QUESTION)

    assert steps(run) == [("planning", "ok"), ("action", "ok")]
    assert run.of(bus.AgentExecutionFinishedEvent)[0].execution_status == "max_steps"
    assert run.totals == ledger.totals == (3, 30, 300)


@both_kinds
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_of_that_last_answer_is_not_made_into_one(scripted, driver, stream):
    with Run().listening(Budget(llm_calls=1)), pytest.raises(BudgetExceeded):
        list(scripted(driver, driver.call_lookup(CITY), max_steps=1).run(QUESTION, stream=stream))


@both_kinds
def test_a_limit_lets_a_paid_answer_through(scripted, driver):
    with Run().listening(Budget(tokens=1, tool_calls=0)):
        result = scripted(driver, driver.answer(ANSWER)).run(QUESTION, return_full_result=True)

    assert result.output == ANSWER


@both_kinds
def test_an_answer_that_fails_its_check_is_no_cancellation(scripted, driver):
    checks = [lambda answer, memory, agent: answer == ANSWER]
    with Run().listening() as run:
        scripted(driver, driver.answer("wrong"), driver.answer(ANSWER), final_answer_checks=checks).run(QUESTION)

    assert set(run.outcomes(bus.EndSpanEvent)) == {"ok"}


@both_kinds
def test_a_streamed_runs_spans_are_not_its_readers(scripted, driver, smolagents):
    items = scripted(driver, driver.call_lookup(CITY), driver.answer(ANSWER), stream_outputs=True).run("x", stream=True)
    with Run().listening() as run, contextlib.closing(items):
        for item in items:
            assert bus.get_current_span() is None
            if isinstance(item, smolagents.FinalAnswerStep):
                break

    assert [(end.outcome, end.output) for end in run.of(bus.AgentExecutionFinishedEvent)] == [("ok", ANSWER)]


@both_kinds
def test_a_tool_gets_a_refusal_as_itself(scripted, driver, ledger):
    def ask_within_budget(city):
        try:
            with bus.register_event_listeners([Budget(llm_calls=0)]):
                return openai_model(ledger.url)([{"role": "user", "content": city}])
        except BudgetExceeded:
            return "too dear"

    agent = scripted(driver, driver.call_lookup(CITY), driver.answer(ANSWER))
    agent.tools["lookup"] = lookup_tool(ask_within_budget)
    with Run().listening() as run:
        assert agent.run(QUESTION) == ANSWER

    assert run.of(bus.ToolExecutionResultEvent)[0].tool_result.content == "too dear"


def test_subclasses_that_call_their_bases_count_once(smolagents, ledger):
    class Model(smolagents.OpenAIModel):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    class Agent(smolagents.ToolCallingAgent):
        def _step_stream(self, memory_step):
            yield from super()._step_stream(memory_step)

    class Tool(type(lookup_tool(lookup))):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    replies = [ToolCalling().call_lookup(CITY), Reply(tool_calls=[("final_answer", {"answer": "x"})], cached_tokens=5)]
    ledger.script = lambda request: replies.pop(0)
    with Run().listening() as run:
        Agent([Tool()], Model("gpt-4o", f"{ledger.url}/v1", "none"), verbosity_level=-1).run(QUESTION)

    assert (len(steps(run)), run.stats.tool_calls.total, run.totals) == (2, 1, ledger.totals)
    assert (run.stats.usage.cached_tokens, run.of(bus.AgentExecutionStartedEvent)[0].span.name) == (5, "Agent")


def test_a_refusal_that_mentions_429_is_not_retried(ledger):
    class Guard(bus.EventListener):
        def __call__(self, event):
            pass

        def raise_if_stopped(self):
            raise bus.RunStopped("4290 spent")

    with bus.instrument(libraries=["openai"]), Run().listening(Guard()) as run, pytest.raises(bus.RunStopped):
        ToolCalling().agent(ledger.url).run(QUESTION)

    assert (run.stats.llm_calls.refused, ledger.requests) == (1, [])


def test_a_reply_that_is_taken_for_a_call_does_not_show_in_a_masked_trace(scripted):
    driver, record = ToolCalling(), Reply('{"name": "Ada Lovelace", "arguments": {}}')
    with Run().listening() as run:
        scripted(driver, record, driver.answer(ANSWER)).run(QUESTION)

    assert len(run.of(bus.ToolNotFoundEvent)) == 1
    assert "Lovelace" not in str([event.to_tracing_info() for event in run.of(bus.Event)])


@both_kinds
def test_a_refusal_in_a_check_of_the_answer_reaches_the_caller(scripted, driver):
    def ask_a_judge(answer, memory, agent):
        return agent.model.generate([{"role": "user", "content": "Is it right?"}])

    agent = scripted(driver, driver.answer(ANSWER), final_answer_checks=[ask_a_judge])
    with Run().listening(Budget(llm_calls=1)) as run, pytest.raises(BudgetExceeded):
        agent.run(QUESTION)
    run.assert_each_span_ended_once()
