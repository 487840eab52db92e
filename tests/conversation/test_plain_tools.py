"""Guards on tools that are plain functions, which are judged in the reply that asks for them."""

import asyncio
import json

import pytest

import eventbus as bus
from eventbus.listeners import LoopDetected, LoopGuard, SecretFound, SecretGuard, ToolDenied, ToolPolicy
from tests.adapters.run import Run
from tests.conversation.loops import asks, call, httpx, offered, result, says, user
from tests.ledger import Reply
from tests.support import Heard
from tests.wire.canned import ASK, ASK_STREAM, CHAT
from tests.wire.readers import for_each_reader, read

DELETING = Reply("On it.", tool_calls=[("delete_file", {"path": "a.txt"})])


def refusal(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return caught.value


@for_each_reader
@pytest.mark.parametrize("body", [ASK, ASK_STREAM], ids=["whole", "streamed"])
def test_a_denied_tool_stops_the_run_and_its_reply_is_billed(ledger, reader, body):
    ledger.script = lambda request: DELETING
    with Run().listening(ToolPolicy(deny="delete_*"), heard := Heard()) as run, pytest.raises(ToolDenied):
        read(reader, ledger.url + CHAT, body)

    [end] = heard.of(bus.ToolExecutionResultEvent)
    assert run.totals == ledger.totals and (end.refused, end.stopped_by) == (True, "tool_policy")


@for_each_reader
def test_a_reply_that_passes_reaches_the_application_unchanged(ledger, reader):
    ledger.script = lambda request: DELETING
    with Run().listening(ToolPolicy(deny="refund")) as run:
        held = read(reader, ledger.url + CHAT, ASK_STREAM)

    assert run.totals == ledger.totals and held == read(reader, ledger.url + CHAT, ASK_STREAM)


def test_no_event_of_a_denied_call_gets_out_of_anthropics_stream(ledger):
    anthropic, seen = pytest.importorskip("anthropic"), []
    ledger.script = lambda request: DELETING
    client = anthropic.Anthropic(base_url=ledger.url, api_key="none")
    with bus.register_event_listeners([ToolPolicy(deny="delete_*")]), pytest.raises(ToolDenied):
        seen.extend(client.messages.create(model="m", max_tokens=9, messages=[user("Hi")], stream=True))

    assert "On" in str(seen) and "delete_file" not in str(seen)


@pytest.mark.parametrize("library", ["groq", "openai"])
def test_an_sdk_does_not_pay_for_a_denied_reply_again(ledger, library):
    sdk = pytest.importorskip(library)
    ledger.script = lambda request: DELETING
    client = (sdk.Groq if library == "groq" else sdk.OpenAI)(base_url=ledger.url + "/v1", api_key="none")
    with bus.instrument(), bus.register_event_listeners([ToolPolicy(deny="delete_*")]), pytest.raises(ToolDenied):
        client.chat.completions.create(**ASK)

    assert ledger.calls == 1


@pytest.mark.parametrize("answer", [True, False])
def test_an_approval_is_awaited_on_the_loop_and_asked_for_once(ledger, answer):
    ledger.script, asked = lambda request: DELETING, []

    async def confirm(request):
        asked.append(dict(request.args))
        await asyncio.sleep(0)
        return answer

    async def main():
        async with bus.register_event_listeners([ToolPolicy(confirm={"delete_file": confirm})]):
            async with httpx.AsyncClient() as client:
                await client.post(ledger.url + CHAT, json=ASK_STREAM)
            async with bus.tool_span("delete_file", {"path": "a.txt"}):
                return "ran"

    if answer:
        assert asyncio.run(main()) == "ran"
    else:
        refusal(ToolDenied, asyncio.run, main())
    assert asked == [{"path": "a.txt"}]


def test_an_approval_does_not_cover_other_arguments():
    asked = []
    with bus.register_event_listeners([ToolPolicy(confirm={"pay": lambda request: not asked.append(request.args)})]):
        call([user("Pay.")], asks("pay", amount=5))
        bus.tool_span("pay", {"amount": 5000}).start().end()

    assert asked == [{"amount": 5}, {"amount": 5000}]


def test_a_forced_tool_needs_no_allowing_but_can_be_denied():
    forced = {"tool_choice": {"type": "function", "function": {"name": "Answer"}}, "tools": offered("Answer")}
    with bus.register_event_listeners([ToolPolicy(allow="search")]):
        call([user("One.")], asks("Answer"), **forced)
        refusal(ToolDenied, call, [user("Two.")], asks("Answer"), tools=offered("Answer"))
    with bus.register_event_listeners([ToolPolicy(deny="Answer")]):
        refusal(ToolDenied, call, [user("One.")], asks("Answer"), **forced)


def test_a_rule_that_fails_refuses_the_reply(failures):
    with bus.register_event_listeners([ToolPolicy(deny=lambda request: 1 / 0)]):
        refusal(bus.RunStopped, call, [user("Go.")], asks("pay"))

    assert [type(error) for error in failures] == [ZeroDivisionError]


def test_a_tool_with_a_span_is_judged_there_so_that_its_model_can_be_told():
    wipe = bus.traced(kind="tool", name="wipe")(lambda: None)
    with bus.register_event_listeners([ToolPolicy(deny=["wipe", "drop"], judge_replies=False)]):
        call([user("Go.")], asks("drop"))
    with bus.register_event_listeners([ToolPolicy(deny="wipe")]):
        reply = call([user("Go.")], asks("wipe"))
        told = refusal(ToolDenied, wipe)
        call([user("Go."), reply, result(str(told))], says("I may not."))


def test_a_plain_tool_is_judged_though_a_traced_one_with_other_parameters_has_its_name():
    namesake = bus.traced(kind="tool", name="wipe")(lambda disk: None)

    def taking(name):
        return [{"type": "function", "function": {"name": "wipe", "parameters": {"properties": {name: {}}}}}]

    with bus.register_event_listeners([ToolPolicy(deny="wipe")]):
        call([user("Go.")], asks("wipe", disk="a"), tools=taking("disk"))
        assert not refusal(ToolDenied, namesake, "a").stops_run
        assert refusal(ToolDenied, call, [user("Now.")], asks("wipe", path="a"), tools=taking("path")).stops_run


def poll(job):
    pass


@bus.traced(kind="tool")
def poll_in_a_span(job):
    pass


def stubborn_agent(task, tool, ran):
    """As frameworks do, it tells the model of a tool's error, and tries a refused call again."""
    messages, refusals = [user(task)], 0
    while refusals < 3 and len(messages) < 20:
        try:
            messages.append(call(messages, asks(tool.__name__, job=1)))
        except bus.RunStopped:
            refusals += 1
            continue
        try:
            messages.append(result(tool(job=1) or ran.append(task) or "busy"))
        except bus.RunStopped as error:
            messages.append(result(str(error)))
    return refusals


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("has_agent_span", [False, True])
@pytest.mark.parametrize(("guard", "runs"), [(LoopGuard, 3), (lambda: ToolPolicy(deny="poll*", on_denial="stop"), 0)])
def test_a_stop_stays_a_stop_and_others_in_the_block_go_on(guard, runs, has_agent_span, is_traced):
    tool = poll_in_a_span if is_traced else poll
    agent, ran = bus.traced(kind="agent")(stubborn_agent) if has_agent_span else stubborn_agent, []
    with Run().listening(guard()) as run:
        assert [agent(task, tool, ran) for task in "ab"] == [3, 3]
        call([user("Hello.")], says("Hello."))

    assert ran == ["a"] * runs + ["b"] * runs and run.stats.usage.total_tokens == 15 * (2 * (runs + 1) + 1)


def test_a_task_that_is_begun_again_after_its_stop_is_refused():
    with Run().listening(ToolPolicy(deny="delete_file")) as run:
        reply = call([user("Tidy up.")], asks("read_file"))
        refusal(ToolDenied, call, [user("Tidy up."), reply, result("old")], asks("delete_file", "call_2"))
        refusal(ToolDenied, call, [user("Tidy up.")], asks("read_file"))

    assert run.totals == (2, 20, 10)


def test_separate_conversations_that_use_a_tool_alike_are_no_loop():
    with bus.register_event_listeners([LoopGuard()]):
        for number in range(6):
            reply = call([user(f"Task {number}")], asks("clock"))
            assert call([user(f"Task {number}"), reply, result("noon")], says("Noon.")) == says("Noon.")


def test_arguments_whose_hashes_are_equal_are_not_the_same():
    with bus.register_event_listeners([LoopGuard(2)]):
        for number in (-1, -2, -1):
            bus.tool_span("step", {"by": number}).start().end()
        bus.tool_span("step", {"by": -2}).start().end()
        refusal(LoopDetected, bus.tool_span("step", {"by": -1}).start)


def test_a_secret_is_found_in_a_new_message_and_again_when_it_is_sent_again():
    history = [user("Hello. " * 400), asks("read"), result(json.dumps({"key": "AKIA" + "B" * 16}))]
    with bus.register_event_listeners([SecretGuard()]):
        call(history[:1], history[1])
        for _ in range(2):
            refusal(SecretFound, call, history, says("Thanks."))
