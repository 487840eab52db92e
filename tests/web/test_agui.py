"""Every stream here is also checked against the ordering rules, by `parse`."""

import asyncio
import json
import sys

import pytest

import eventbus
from eventbus import REDACTED, UNMASKED, LlmCompletion, Message, TokenUsage, ToolRequest, record_event
from eventbus.agent import AgentExecutor, ScriptedModel
from eventbus.integrations.agui import agui_stream
from eventbus.recording import resume
from tests.otel.test_conversations import tool_loop
from tests.web.agui_rules import of_type, parse, texts

KEY = "sk-" + "a" * 48


def run(work, event_classes=None, **options):
    async def read():
        frames = agui_stream(eventbus.stream_events(work, event_classes), **options)
        return "".join([frame async for frame in frames])

    return parse(asyncio.run(read()))


def say(*chunks):
    with eventbus.llm_span("m", "hi") as call:
        for chunk in chunks:
            call.add_chunk(chunk)


async def lookup(query: str):
    await asyncio.sleep(0)
    return {"found": f"hush-result {KEY}"}


def broken():
    raise ValueError(f"hush-error {KEY}")


def parallel_tools():
    calls = [ToolRequest("lookup", {"query": "hush-argument"}, "call_0"), ToolRequest("broken", {}, "call_0")]
    replies = [LlmCompletion(Message("Let me look.", "assistant", calls), TokenUsage(5, 1)), "It is sunny."]
    return AgentExecutor(ScriptedModel(replies, usage=TokenUsage(10, 3)), [lookup, broken]).run("hush-question")


def test_parallel_tools_with_one_id_stay_apart_and_only_the_assistants_text_is_clear():
    events = run(parallel_tools(), thread_id="t", run_id="r")
    assert texts(events) == ["Let me look.", "It is sunny."]
    starts = of_type(events, "TOOL_CALL_START")
    assert [(e["toolCallName"], e["toolCallId"]) for e in starts] == [("lookup", "call_0"), ("broken", "call_0-2")]
    assert starts[0]["parentMessageId"] == of_type(events, "TEXT_MESSAGE_START")[0]["messageId"]
    assert json.loads(of_type(events, "TOOL_CALL_ARGS")[0]["delta"]) == {"arguments": "** MASKED **"}
    results = {event["toolCallId"]: event["content"] for event in of_type(events, "TOOL_CALL_RESULT")}
    assert results == {"call_0": "** MASKED **", "call_0-2": "ValueError: ** MASKED **"}
    assert "hush" not in json.dumps(events)
    assert (events[-1]["threadId"], events[-1]["runId"], events[-1]["outcome"]) == ("t", "r", {"type": "success"})
    assert events[-1]["usage"] == [{"model": "scripted", "inputTokens": 15, "outputTokens": 4, "totalTokens": 19}]


def test_arguments_results_and_errors_follow_the_policy():
    sent = json.dumps(run(parallel_tools(), masking=REDACTED))
    assert all(word in sent for word in ("hush-argument", "hush-result", "hush-error"))
    assert KEY not in sent
    sent = json.dumps(run(parallel_tools(), masking=eventbus.MASKED.derive(reveal=["tool_request.inputs"])))
    assert "hush-argument" in sent
    assert "hush-result" not in sent


def test_nested_agents_are_subagents_of_their_tool_calls():
    def asking(name, tool, *more):
        replies = [[ToolRequest(each.__name__, {"question": "?"}, f"ask {each.__name__}") for each in (tool, *more)]]
        return AgentExecutor(ScriptedModel([*replies, f"{name} is done"]), [tool, *more], name=name)

    leaf = AgentExecutor(ScriptedModel(["leaf is done"]), name="leaf")
    failing = AgentExecutor(ScriptedModel([KeyError("hush")]), name="failing")
    events = run(asking("top", asking("middle", leaf.as_tool()).as_tool(), failing.as_tool()).run("?"))
    started = {event["name"]: event for event in of_type(events, "SUBAGENT_STARTED")}
    assert {name: event["parentToolCallId"] for name, event in started.items()} == {
        name: f"ask {name}" for name in ("middle", "leaf", "failing")
    }
    assert started["leaf"]["parentSubagentRunId"] == started["middle"]["subagentRunId"]
    assert texts(events) == ["leaf is done", "middle is done", "top is done"]
    lanes = [event.get("subagentRunId") for event in of_type(events, "TEXT_MESSAGE_START")]
    assert lanes == [started["leaf"]["subagentRunId"], started["middle"]["subagentRunId"], None]
    (error,) = of_type(events, "SUBAGENT_ERROR")
    assert (error["subagentRunId"], error["code"]) == (started["failing"]["subagentRunId"], "KeyError")


def test_a_failure_ends_the_stream_and_reaches_the_servers_log(caplog):
    def work():
        with eventbus.step_span("s"), eventbus.llm_span("m", "hi") as call:
            call.add_chunk("half")
            raise TimeoutError("hush")

    events = run(work)
    assert texts(events) == ["half"]
    assert (events[-1]["type"], events[-1]["code"], events[-1]["message"]) == (
        "RUN_ERROR",
        "TimeoutError",
        eventbus.MASK,
    )
    assert caplog.records[-1].exc_info[0] is TimeoutError and "in work" in caplog.text


def test_work_that_exits_fails_its_run_and_not_the_server():
    assert run(lambda: sys.exit(2))[-1]["code"] == "SystemExit"


def test_a_cancelled_run_finishes_as_cancelled():
    token = eventbus.CancellationToken()

    async def hang():
        token.cancel()
        await asyncio.Event().wait()

    inner = AgentExecutor(ScriptedModel([ToolRequest("hang")]), [hang], name="inner")
    model = ScriptedModel([ToolRequest("inner", {"question": "?"})])
    events = run(AgentExecutor(model, [inner.as_tool()], cancellation_token=token).run("?"))
    assert of_type(events, "SUBAGENT_ERROR")[0]["code"] == "cancelled"
    assert events[-1]["outcome"] == {"type": "cancelled"}


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (asyncio.CancelledError(), "cancelled"),
        (ExceptionGroup("stopped", [eventbus.RunCancelled()]), "cancelled"),
        (eventbus.RunInterrupted(), "interrupt"),
    ],
)
def test_what_is_no_failure_does_not_end_as_one(error, outcome):
    async def work():
        raise error

    assert run(work)[-1]["outcome"]["type"] == outcome


def test_a_pause_names_its_tool_call_unless_the_agent_deals_with_it():
    def pause():
        with eventbus.tool_span("pay", ToolRequest("pay", {}, "call_7")):
            raise eventbus.RunInterrupted

    def carry_on():
        with eventbus.agent_span("a"), pytest.raises(eventbus.RunInterrupted):
            pause()

    events = run(pause)
    assert events[-1]["outcome"]["interrupts"][0]["toolCallId"] == "call_7"
    assert of_type(events, "TOOL_CALL_RESULT") == []
    assert run(carry_on)[-1]["outcome"] == {"type": "success"}


def test_model_calls_need_no_message_events_and_equal_replies_are_all_sent():
    def work():
        say("o", "", "k")
        for _ in range(2):
            with eventbus.llm_span("m", "hi") as call:
                call.set_result("ok")
            record_event(eventbus.ConversationMessageAddedEvent(message=Message("ok", "assistant")))
        say()

    assert texts(run(work)) == ["ok", "ok", "ok"]


@pytest.mark.parametrize("streams", [True, False])
def test_message_events_around_a_model_call_do_not_repeat_it(streams):
    reply = Message("a b", "assistant")

    def work():
        with eventbus.agent_span("a"):
            record_event(eventbus.ConversationMessageStreamStartedEvent(message=Message("", "assistant")))
            with eventbus.llm_span("m", "hi") as call:
                call.add_chunk("a b" if streams else "")
                call.set_result(reply)
            record_event(eventbus.ConversationMessageStreamEndedEvent(message=reply))
            record_event(eventbus.ConversationMessageAddedEvent(message=reply))

    assert texts(run(work)) == ["a b"]


@pytest.mark.parametrize("streaming", [(0, 1), (0,), (1,), ()])
def test_a_model_call_observed_twice_is_sent_once(streaming):
    def work():
        with eventbus.llm_span("m", "hi") as framework, eventbus.llm_span("m", "hi") as sdk:
            for chunk in "abc":
                for index in streaming:
                    (sdk, framework)[index].add_chunk(chunk)
            sdk.set_result("abc")
            framework.set_result("abc")

    assert texts(run(work)) == ["abc"]


def test_a_tools_own_model_call_is_withheld_like_its_result():
    def work():
        with eventbus.tool_span("summarize"):
            say("hush")

    assert texts(run(work)) == []
    assert texts(run(work, masking=UNMASKED)) == ["hush"]


def test_events_recorded_by_hand():
    def work():
        record_event(eventbus.ConversationMessageAddedEvent(message=Message("hush", "system")))
        record_event(eventbus.StepInvocationStartEvent(step="plan", inputs={}))
        record_event(eventbus.ConversationMessageStreamChunkEvent(chunk="streamed"))
        record_event(eventbus.ConversationMessageStreamEndedEvent(message=Message("streamed", "assistant")))
        record_event(eventbus.LlmGenerationResponseEvent(llm="m", completion="streamed"))
        record_event(eventbus.StepInvocationResultEvent(step="plan", step_result={}))
        record_event(eventbus.ToolExecutionStartEvent(tool="clock", tool_request={"zone": "UTC"}))
        record_event(eventbus.ToolExecutionResultEvent(tool="clock", tool_result="noon"))
        record_event(eventbus.ToolExecutionResultEvent(tool="unannounced", tool_result=[1]))
        record_event(eventbus.ConversationMessageAddedEvent(message=Message("whole", "assistant")))
        record_event(eventbus.CustomEvent(name="chart", data=None))
        record_event(eventbus.ProgressEvent(title="indexing", message="3 of 4"))

    events = run(work, masking=UNMASKED)
    assert texts(events) == ["streamed", "whole"]
    assert [event["type"] for event in events[1:6:4]] == ["STEP_STARTED", "STEP_FINISHED"]
    assert [event["toolCallName"] for event in of_type(events, "TOOL_CALL_START")] == ["clock", "unannounced"]
    assert [event["content"] for event in of_type(events, "TOOL_CALL_RESULT")] == ["noon", "[1]"]
    assert [(event["name"], event["value"]) for event in of_type(events, "CUSTOM")] == [
        ("chart", None),
        ("progress", {"title": "indexing", "message": "3 of 4"}),
    ]


def test_parallel_steps_of_one_name_are_told_apart():
    async def node():
        with eventbus.step_span("node"):
            await asyncio.sleep(0)

    async def work():
        await asyncio.gather(node(), node())
        await node()

    assert [event["stepName"] for event in of_type(run(work), "STEP_STARTED")] == ["node", "node (2)", "node"]


def test_text_stays_text():
    forged = '\r\n\r\ndata: {"type":"RUN_ERROR"}\n\n\u2028'
    events = run(lambda: say(forged, "\ud800"), thread_id="\ud800")
    assert texts(events)[0].startswith(forged)
    assert events[-1]["type"] == "RUN_FINISHED"


def test_lost_events_are_announced(drops):
    async def flood():
        for _ in range(100_003):
            record_event(event)

    event = eventbus.TextEvent(text="x")
    assert of_type(run(flood), "CUSTOM")[0]["value"] == {"count": 3}


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="stream_events"):
        agui_stream(say)
    for options in ({"masking": False}, {"thread_id": 7}):
        with pytest.raises(TypeError, match=next(iter(options))):
            agui_stream(eventbus.stream_events(say), **options)


def call_with(model, usage):
    with eventbus.llm_span(model, "hi") as call:
        call.set_result(LlmCompletion("x", usage))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("other", "counts"),
    [
        (None, {}),
        (TokenUsage(5), {"inputTokens": 105}),
        (TokenUsage(5, 1), {"inputTokens": 105, "outputTokens": 11, "totalTokens": 116}),
    ],
)
def test_a_count_that_one_call_lacks_is_left_out(other, counts, order):
    def work():
        for usage in [TokenUsage(100, 10, cached_tokens=50), other][::order]:
            call_with("m", usage)

    assert run(work)[-1]["usage"] == [{"model": "m", **counts}]


def test_an_unfinished_call_makes_its_models_usage_unknown_and_a_refused_one_does_not():
    def work():
        call_with("refused", TokenUsage(1, 2))
        call_with("unfinished", TokenUsage(1, 2))
        eventbus.llm_span("unfinished", "hi").start()
        with eventbus.register_event_listeners([token := eventbus.CancellationToken()]):
            token.cancel()
            call_with("refused", None)

    exact = {"model": "refused", "inputTokens": 1, "outputTokens": 2, "totalTokens": 3}
    assert run(work)[-1]["usage"] == [exact, {"model": "unfinished"}]


def test_an_inferred_tool_is_a_tool_call_between_its_two_replies():
    events = run(tool_loop)
    kinds = [event["type"].removeprefix("TOOL_CALL_") for event in events[1:-1]]
    assert kinds[:5] == ["START", "ARGS", "END", "RESULT", "TEXT_MESSAGE_START"]
    assert (events[1]["toolCallName"], events[1]["toolCallId"], texts(events)) == ("weather", "call_1", ["Sunny."])
    assert "hush" not in json.dumps(events)


def test_a_replayed_call_speaks_but_uses_nothing(ledger, tmp_path):
    client = pytest.importorskip("openai").OpenAI(base_url=f"{ledger.url}/v1", api_key="none")

    def work():
        with resume(tmp_path / "job.jsonl"):
            client.chat.completions.create(model=KEY, messages=[{"role": "user", "content": "hi"}])

    live, replayed = run(work), run(work)
    assert (ledger.calls, texts(replayed), "usage" in replayed[-1]) == (1, texts(live), False)
    assert texts(live) and live[-1]["usage"][0]["totalTokens"] and KEY not in json.dumps(live)
