"""A request continues the call whose reply it carries, which gives runs and tool spans with no adapter."""

import base64
import concurrent.futures
import gc
import json
import sys
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

import eventbus as bus
from tests.adapters.run import Run
from tests.conversation.loops import URL, USAGE, asks, call, httpx, offered, play, result, says, user
from tests.support import Heard

SYSTEM = {"role": "system", "content": "Be brief. " * 300}
WEATHER = [SYSTEM, user("Weather?"), asks("search", city="Lima"), result("sunny"), says("It is sunny.")]


@pytest.fixture
def heard():
    with bus.register_event_listeners([heard := Heard()], raise_errors=True):
        yield heard


def requests(heard):
    return heard.of(bus.LlmGenerationRequestEvent)


def tools(heard):
    return [(end.tool.name, end.tool_result.content, end.inferred) for end in heard.of(bus.ToolExecutionResultEvent)]


def traces(heard):
    return {event.span.trace_id for event in heard.events}


def test_a_tool_between_two_calls_is_a_span_of_their_run(heard):
    play(WEATHER, tools=offered("search"))

    first, reply, start, end, second, _ = heard.events
    assert (start.tool_request.args, end.tool_result.content, start.inferred) == ({"city": "Lima"}, "sunny", True)
    assert first.timestamp < start.timestamp <= reply.timestamp < end.timestamp <= second.timestamp
    assert (second.continues, second.kept_messages, second.differs_in) == (first.span.span_id, 2, None)
    assert [part for part, _, _ in second.new_parts] == ["assistant", "tool:search"]
    assert second.new_parts[1] == ("tool:search", len("sunny"), 0)
    assert len(traces(heard)) == 1
    assert second.prompt.messages[0] is first.prompt.messages[0] and second.prompt.tools is first.prompt.tools


def test_real_tool_loops_have_the_right_tool_calls(recorded):
    rows, counts = recorded("tool-loops.jsonl"), []
    for row in rows:
        with Run().listening() as run:
            for each in row["exchanges"]:
                body = each["reply"].encode() if "reply" in each else base64.b64decode(each["reply_base64"])
                response = httpx.Response(200, headers=each["headers"], content=iter([body]))
                with httpx.Client(transport=httpx.MockTransport(lambda _, response=response: response)) as client:
                    client.post(each["url"], json=each["request"])
        counts.append(run.stats.tool_calls.total)
    assert len(rows) == 27 and counts == [row["right_tool_calls"] for row in rows]


def test_real_conversations_are_one_run_each_with_every_answered_tool_once(recorded, heard):
    conversations, answered = [row["messages"] for row in recorded("conversations.jsonl")], []
    for messages in conversations:
        play(messages)
        last = max(at for at, message in enumerate(messages) if message["role"] == "assistant")
        answered += [(each["name"], each["content"], True) for each in messages[:last] if each["role"] == "tool"]

    assert tools(heard) == answered and len(traces(heard)) == len(conversations) == 50


def test_old_tool_calls_an_unanswered_one_and_a_retry_add_no_span(heard):
    history = [*WEATHER, user("And tomorrow?")]
    call(history, forecast := asks("forecast", "call_2"))
    for _ in range(2):
        call([*history, forecast, result("rain", "call_2")], asks("final_answer", "call_3"))

    assert tools(heard) == [("forecast", "rain", True)]


def test_a_prompts_examples_do_not_link_it_to_a_call_that_said_the_same(heard):
    for text in ("good", "fine", "nice"):
        call([user("lovely"), says("positive"), user(text)], says("positive"))

    assert [start.continues for start in requests(heard)] == [None] * 3


def test_agents_that_share_a_prefix_and_every_id_keep_their_own_runs(heard):
    def agent(name):
        play([SYSTEM, user("Go."), asks("look"), result(name), asks("look"), result(name * 2), says("Done.")])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(bus.bind(agent), "abcdefgh"))

    by_run = dict.fromkeys(traces(heard), "")
    for end in heard.of(bus.ToolExecutionResultEvent):
        by_run[end.span.trace_id] += end.tool_result.content
    assert sorted(by_run.values()) == [name * 3 for name in "abcdefgh"]


def test_a_sub_agent_is_a_run_of_its_own(heard):
    call(WEATHER[:2], asked := asks("delegate"))
    play([user("Look it up."), *WEATHER[2:]])
    call([*WEATHER[:2], asked, result("It is sunny.")], says("Sunny."))

    assert [name for name, *_ in tools(heard)] == ["search", "delegate"] and len(traces(heard)) == 2


MARKED = {"role": "user", "content": [{"type": "text", "text": "Weather?", "cache_control": {"type": "ephemeral"}}]}


@pytest.mark.parametrize(
    ("before", "fields", "differs_in", "kept"),
    [
        (WEATHER[:2], {"model": "gpt-4o-mini"}, "model", 2),
        (WEATHER[:2], {"tools": offered("search", "book")}, "tools", 2),
        ([SYSTEM | {"content": "It is noon."}, WEATHER[1]], {}, "system", 0),
        ([SYSTEM, user("A summary.")], {}, "history", 1),
        ([SYSTEM, MARKED], {}, None, 2),
    ],
)
def test_a_changed_prompt_is_still_linked_and_says_where_it_differs(heard, before, fields, differs_in, kept):
    call(WEATHER[:2], WEATHER[2], tools=offered("search"))
    call([*before, *WEATHER[2:4]], WEATHER[4], **{"tools": offered("search")} | fields)

    assert (requests(heard)[1].differs_in, requests(heard)[1].kept_messages) == (differs_in, kept)
    assert tools(heard) == [("search", "sunny", True)]


def test_history_that_the_provider_keeps_is_linked_by_its_id(heard):
    asked = {"type": "function_call", "call_id": "c1", "name": "search", "arguments": "{}"}
    reply = {"id": "resp_1", "status": "completed", "output": [asked], "usage": USAGE}
    client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=reply)))
    answer = [{"type": "function_call_output", "call_id": "c1", "output": "sunny"}]
    for previous, items in (("resp_0", "Weather?"), ("resp_1", answer)):
        body = {"model": "gpt-4o", "input": items, "previous_response_id": previous}
        client.post(URL.replace("chat/completions", "responses"), json=body)

    first, second = requests(heard)
    assert (first.continues, first.new_parts[0]) == (None, ("other", None, 0))
    assert (second.continues, second.kept_messages) == (first.span.span_id, None)
    assert tools(heard) == [("search", "sunny", True)]


@pytest.mark.parametrize("run_tool", ["traced", "renamed", "span", "by hand"])
def test_a_tool_with_a_span_of_its_own_counts_once(heard, run_tool):
    call(WEATHER[:2], WEATHER[2])
    if run_tool == "span":
        bus.tool_span("search").start().end()
    elif run_tool == "by hand":
        bus.record_event(bus.ToolExecutionStartEvent(tool="search", tool_request={}))
    else:
        bus.traced(kind="tool", name="search" if run_tool == "traced" else "look_up")(lambda city: "sunny")("Lima")
    call(WEATHER[:4], WEATHER[4])

    assert [start.inferred for start in heard.of(bus.ToolExecutionStartEvent)] == [None]


def test_spans_by_hand_are_linked_as_requests_are(heard):
    for size in (2, 4):
        with bus.llm_span("gpt-4o", WEATHER[:size]) as span:
            span.set_result(WEATHER[size])

    first, second = requests(heard)
    assert tools(heard) == [("search", "sunny", True)] and second.prompt.messages[1] is first.prompt.messages[1]


def test_a_start_that_is_read_back_has_the_same_parts(heard):
    play(WEATHER)

    start = requests(heard)[1]
    assert bus.from_tracing_info(json.loads(json.dumps(start.to_tracing_info()))).new_parts == start.new_parts != ()


def test_a_block_that_stays_open_forgets_its_oldest_conversations():
    def converse(numbers):
        for number in numbers:
            with bus.llm_span("gpt-4o", f"Question {number}") as span:
                span.set_result(f"Answer {number}")
        gc.collect()
        return sys.getallocatedblocks()

    with bus.register_event_listeners([id]):
        full = converse(range(2500))
        assert converse(range(2500, 4500)) - full < 500


def test_blocks_side_by_side_share_no_conversation_and_a_table_goes_with_its_block(heard):
    with bus.register_event_listeners([]):
        call(WEATHER[:2], WEATHER[2])
    message = weakref.ref(heard.events[0].prompt.messages[0])
    heard.events.clear()
    with bus.register_event_listeners([]):
        call(WEATHER[:4], WEATHER[4])

    gc.collect()
    assert (requests(heard)[0].continues, tools(heard), message()) == (None, [], None)


def test_a_name_that_no_offered_tool_has_stays_masked(heard):
    play([user("Hi"), asks("mail jane@example.com"), result("no such tool"), says("Sorry.")], tools=offered("search"))

    assert tools(heard) == [("unknown", "no such tool", True)]
    assert "jane" not in json.dumps([event.to_tracing_info() for event in heard.events])


TEXTS = st.sampled_from(["yes", 'a "quoted" ], {text}', "é😀\\", '"messages": [{', "long " * 500])
MESSAGES = st.lists(st.builds(user, TEXTS) | st.builds(says, TEXTS), min_size=1, max_size=6)


@given(st.lists(st.tuples(MESSAGES, st.sampled_from([None, 2]), st.booleans()), min_size=1, max_size=4))
def test_a_body_reads_the_same_whatever_was_sent_before_it(bodies):
    reply = httpx.Response(200, json={"choices": [{"message": says("ok")}], "usage": USAGE})
    client = httpx.Client(transport=httpx.MockTransport(lambda _: reply))
    with bus.register_event_listeners([heard := Heard()], raise_errors=True):
        for messages, indent, has_decoy in bodies:
            body = {"metadata": {"messages": [user("decoy")]}} if has_decoy else {}
            body |= {"messages": [SYSTEM, *messages], "model": "gpt-4o"}
            client.post(URL, content=json.dumps(body, indent=indent, ensure_ascii=has_decoy))

    read = [[(each.role, each.content) for each in start.prompt.messages[1:]] for start in requests(heard)]
    assert read == [[(each["role"], each["content"]) for each in messages] for messages, *_ in bodies]
