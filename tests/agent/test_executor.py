import asyncio
import json
import threading

import pytest

import eventbus as bus
from eventbus import CancellationToken, LlmCompletion, Message, RunCancelled, TokenUsage, ToolRequest
from eventbus.agent import AgentExecutor, ScriptedModel, needs_confirmation
from eventbus.listeners import Budget, BudgetExceeded


def add_numbers(a: int, b: int = 1):
    """Add two numbers."""
    return a + b


def explode():
    raise OSError("disk on fire")


def run(agent, heard=None, question="question"):
    with bus.register_event_listeners([] if heard is None else [heard.append]):
        return asyncio.run(agent.run(question))


def of(cls, events):
    return [event for event in events if isinstance(event, cls)]


def echo_last(prompt):
    return str(prompt.messages[-1])


def test_a_run_records_every_stage_in_order():
    heard = []
    model = ScriptedModel([ToolRequest(" add numbers ", {"a": 2, "b": 3}), echo_last], usage=TokenUsage(10, 1))
    result = run(AgentExecutor(model, [add_numbers]), heard)
    assert (result.answer, result.status, result.usage) == ("5", "finished", TokenUsage(20, 2))
    turn = ["AgentExecutionIterationStarted", "AgentNextActionDecisionStart", "LlmGenerationRequest"]
    decision = ["LlmGenerationResponse", "ConversationMessageAdded", "LlmOutputParsed", "AgentDecidedNextAction"]
    assert [type(event).__name__.removesuffix("Event") for event in heard] == [
        *("ConversationExecutionStarted", "AgentExecutionStarted", "ConversationCreated", "ConversationMessageAdded"),
        *turn,
        *decision,
        *("ToolExecutionStart", "ToolExecutionResult", "ConversationMessageAdded", "AgentExecutionIterationFinished"),
        *turn,
        *("ConversationMessageStreamStarted", "ConversationMessageStreamChunk", "ConversationMessageStreamEnded"),
        *decision,
        *("AgentExecutionIterationFinished", "AgentExecutionFinished", "ConversationExecutionFinished"),
    ]
    assert of(bus.LlmGenerationRequestEvent, heard)[0].prompt.tools[0] == bus.Tool(
        "add_numbers",
        "Add two numbers.",
        {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a"]},
    )


def test_usage_is_none_when_none_was_reported():
    assert run(AgentExecutor(ScriptedModel(["hi"]))).usage is None


def test_tools_of_one_turn_run_in_parallel():
    barrier = threading.Barrier(3, timeout=10)

    def meet():
        return barrier.wait()

    model = ScriptedModel([[ToolRequest("meet") for _ in range(3)], "done"])
    heard = []
    run(AgentExecutor(model, [meet], break_if_error=True), heard)
    assert sorted(event.tool_result.content for event in of(bus.ToolExecutionResultEvent, heard)) == [0, 1, 2]


FAULTS = [
    (ToolRequest("explode"), bus.ExceptionRaisedEvent, OSError, "disk on fire"),
    (ToolRequest("nope"), bus.ToolNotFoundEvent, LookupError, "no tool 'nope'"),
    (ToolRequest("add_numbers", {"c": 1}), bus.LlmOutputParseErrorEvent, ValueError, "do not fit"),
    (ToolRequest("add_numbers", {"arguments": "{oops"}), bus.LlmOutputParseErrorEvent, ValueError, "not a JSON object"),
]


@pytest.mark.parametrize(("call", "event_class", "error", "text"), FAULTS)
def test_a_fault_goes_back_to_the_model_unless_it_should_break(call, event_class, error, text):
    heard = []
    assert text in run(AgentExecutor(ScriptedModel([call, echo_last]), [explode, add_numbers]), heard).answer
    assert len(of(event_class, heard)) == 1
    with pytest.raises(error, match=text):
        run(AgentExecutor(ScriptedModel([call]), [explode, add_numbers], break_if_error=True))


def test_an_output_parser_gives_tool_calls_answers_and_second_chances():
    def parse(text):
        data = json.loads(text)
        return ToolRequest(data["tool"], data["args"]) if "tool" in data else data

    heard = []
    model = ScriptedModel(["not json", '{"tool": "add_numbers", "args": {"a": 1}}', '{"sum": 2}'])
    assert run(AgentExecutor(model, [add_numbers], output_parser=parse), heard).answer == {"sum": 2}
    assert [event.text for event in of(bus.LlmOutputParseErrorEvent, heard)] == ["not json"]
    assert of(bus.ToolExecutionResultEvent, heard)[0].tool_result.content == 2


def test_memory_is_written_only_on_success():
    memory, heard = [Message("earlier")], []
    call = ToolRequest("add_numbers", {"a": 1})
    result = run(AgentExecutor(ScriptedModel([call] * 9), [add_numbers], memory=memory, max_iterations=2), heard)
    assert (result.status, result.answer) == ("max_iterations", None)
    assert [event.execution_status for event in heard[-2:]] == ["max_iterations"] * 2
    with pytest.raises(TimeoutError):
        run(AgentExecutor(ScriptedModel([call, TimeoutError()]), [add_numbers], memory=memory))
    assert len(memory) == 1
    run(AgentExecutor(ScriptedModel([call, lambda prompt: str(prompt.messages[0])]), [add_numbers], memory=memory))
    assert [(each.role, str(each)) for each in memory[1:]] == [
        ("user", "question"),
        ("assistant", ""),
        ("tool", "2"),
        ("assistant", "earlier"),
    ]


@pytest.mark.parametrize(("answer", "reply"), [(True, "2"), (False, "refused"), ("too risky", "too risky")])
def test_a_marked_tool_runs_only_when_confirmed(answer, reply):
    heard = []
    model = ScriptedModel([ToolRequest("add_numbers", {"a": 1}), echo_last])
    agent = AgentExecutor(model, [needs_confirmation(add_numbers)], confirm=lambda request: answer)
    assert reply in run(agent, heard).answer
    assert of(bus.ToolConfirmationRequestEndEvent, heard)[0].tool_request.confirmed is (answer is True)
    assert len(of(bus.ToolExecutionStartEvent, heard)) == (answer is True)


@pytest.mark.filterwarnings("error")
def test_a_confirmed_tool_runs_under_other_decorators():
    model = ScriptedModel([ToolRequest("add_numbers", {"a": 1}), echo_last])
    marked = needs_confirmation(bus.traced(needs_confirmation(add_numbers)))
    assert run(AgentExecutor(model, [bus.traced(marked)], confirm=lambda request: True), []).answer == "2"


def test_a_marked_function_that_is_called_directly_runs_and_warns():
    with pytest.warns(RuntimeWarning, match="'len' needs confirmation.*running unconfirmed"):
        assert needs_confirmation(len)("ab") == 2


def test_confirming_one_tool_confirms_no_other():
    def outer():
        return needs_confirmation(len)("ab")

    model = ScriptedModel([ToolRequest("outer"), echo_last])
    with pytest.warns(RuntimeWarning, match="'len' needs confirmation"):
        run(AgentExecutor(model, [needs_confirmation(outer)], confirm=lambda request: True), [])


def test_bad_settings_are_refused():
    model = ScriptedModel([])
    with pytest.raises(ValueError, match="pass confirm="):
        AgentExecutor(model, [needs_confirmation(explode)])
    with pytest.raises(ValueError, match="two tools"):
        AgentExecutor(model, [explode, explode])
    with pytest.raises(TypeError, match="as_tool"):
        AgentExecutor(model, [AgentExecutor(model)])


def test_a_nested_agent_streams_live_and_says_who_it_is():
    inner = AgentExecutor(ScriptedModel([LlmCompletion("inner words", TokenUsage(5, 5))]), name="helper")
    model = ScriptedModel([ToolRequest("helper", {"question": "?"}), "outer"], usage=TokenUsage(1, 1))

    async def main():
        return [event async for event in AgentExecutor(model, [inner.as_tool()], name="boss").stream_events("q")]

    events = asyncio.run(main())
    assert [(event.span.agent_path, event.chunk) for event in of(bus.ConversationMessageStreamChunkEvent, events)] == [
        (("boss", "helper"), "inner "),
        (("boss", "helper"), "words"),
        (("boss",), "outer"),
    ]
    assert len(of(bus.ConversationExecutionStartedEvent, events)) == 1
    assert events[-1].output.usage == TokenUsage(7, 7)


@pytest.mark.parametrize("hung", ["model", "async_tool", "thread_tool"])
def test_cancelling_interrupts_a_hung_call(hung):
    token, release, heard = CancellationToken(), threading.Event(), []

    async def async_tool():
        token.cancel("enough")
        await asyncio.Event().wait()

    def thread_tool():
        token.cancel("enough")
        release.wait()

    class HungModel:
        llm = bus.LlmModel("hung")

        async def generate(self, prompt, on_chunk):
            await async_tool()

    model = HungModel() if hung == "model" else ScriptedModel([ToolRequest(hung)])
    try:
        with pytest.raises(RunCancelled, match="enough"):
            run(AgentExecutor(model, [async_tool, thread_tool], cancellation_token=token), heard)
    finally:
        release.set()
    assert [event.outcome for event in of(bus.EndSpanEvent, heard)][-3:] == ["cancelled"] * 3
    assert len(of(bus.StartSpanEvent, heard)) == len(of(bus.EndSpanEvent, heard))
    assert of(bus.ExceptionRaisedEvent, heard) == []


def test_a_sub_agent_in_a_thread_stops_at_its_next_call_once_the_reader_leaves():
    calls, left, stopped = [], threading.Event(), threading.Event()

    def reply(prompt):
        calls.append(1)
        return ToolRequest("wait_for_reader")

    def wait_for_reader():
        left.wait(10)

    def delegate():
        try:
            asyncio.run(AgentExecutor(ScriptedModel([reply] * 10), [wait_for_reader], name="sub").run("go"))
        except RunCancelled:
            stopped.set()

    async def main():
        agent = AgentExecutor(ScriptedModel([ToolRequest("delegate")]), [delegate])
        async with agent.stream_events("q", bus.ToolExecutionStartEvent) as stream:
            async for event in stream:
                if event.tool.name == "wait_for_reader":
                    break

    asyncio.run(main())
    left.set()
    assert stopped.wait(10)
    assert len(calls) == 1


def test_a_budget_lets_the_call_that_it_allowed_finish():
    async def transfer():
        await asyncio.sleep(0.01)

    heard = []
    agent = AgentExecutor(ScriptedModel([[ToolRequest("transfer"), ToolRequest("transfer")]]), [transfer])
    with bus.register_event_listeners([Budget(tool_calls=1)]), pytest.raises(BudgetExceeded):
        run(agent, heard)
    assert [event.outcome for event in of(bus.ToolExecutionResultEvent, heard)] == ["cancelled", "ok"]
