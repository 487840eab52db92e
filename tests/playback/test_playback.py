"""`playback`: matching, tools, and recordings that cannot be played."""

import asyncio
import contextlib
import random

import pytest

import eventbus as bus
from eventbus import traced
from eventbus.agent import AgentExecutor
from eventbus.listeners import RunStats, ToolDenied, ToolPolicy
from eventbus.recording import read_runs
from eventbus.testing import PlaybackError, capture_events, playback, scripted_models
from tests.ledger import Reply
from tests.playback.asking import agent, ask, embed, post


@pytest.fixture
def url(ledger):
    ledger.script = lambda request: "re: " + request.json["messages"][-1]["content"] if request.api == "chat" else ""
    return ledger.url


@pytest.fixture
def playing(ledger, path):
    """Plays what has been recorded, and checks afterwards that the server heard no more."""
    played = []

    def play(source=path, **options):
        ledger.reset()
        played.append(True)
        return playback(source, **options)

    yield play
    assert played and ledger.requests == []


def test_answers_go_by_prompt_in_any_order_with_the_same_bill(url, recording, playing):
    with recording(), bus.register_event_listeners([live := RunStats()]):
        for question in "aab":
            ask(url, question)
    with playing(), bus.register_event_listeners([played := RunStats()]):
        assert [ask(url, question) for question in "baa"] == ["re: b", "re: a", "re: a"]
    assert (played.usage, played.cost, played.llm_calls.total) == (live.usage, live.cost, 3)


def test_a_run_object_plays_and_a_whole_reply_can_be_streamed(url, recording, playing, path):
    with recording():
        ask(url, "two words")
    with playing(source=read_runs(path)[0]), capture_events() as events:
        assert post(url, "two words", stream=True).text.endswith("data: [DONE]\n\n")
    assert [event.chunk for event in events.of(bus.ConversationMessageStreamChunkEvent)] == ["re: ", "two ", "words"]


@pytest.mark.parametrize("masking", [bus.REDACTED, bus.REDACTED.derive(patterns={"ticket": r"T-\d+"})])
def test_the_live_prompt_is_compared_under_the_recordings_redaction(url, recording, playing, path, masking):
    question = "Tell ana@example.com of T-17 today"
    with recording(masking):
        ask(url, question)
    assert "ana@" not in path.read_text()
    with playing():
        assert ask(url, question).startswith("re: Tell [REDACTED:email] of ")
    with pytest.raises(PlaybackError, match="no recorded prompt"), playing():
        ask(url, question.replace("today", "tomorrow"))


def test_a_mismatch_shows_where_the_nearest_prompt_differs_redacted(url, recording, playing):
    with recording(bus.UNMASKED):
        ask(url, "unrelated")
        ask(url, "same start", "x" * 500 + " mail bo@example.com about cats")
    with pytest.raises(PlaybackError) as caught, playing():
        ask(url, "same start", "x" * 500 + " mail cy@example.com about dogs")
    text = str(caught.value)
    assert "item 2" in text and "about cats" in text and "about dogs" in text and "match='order'" in text
    assert "@example" not in text and len(text) < 500


def test_by_order_each_agent_gets_its_own_answers_whatever_the_prompt(url, recording, playing):
    def run(names, wording):
        answers = {}
        for name in names:
            with bus.agent_span(name):
                answers[name] = [ask(url, f"{wording} {name} {turn}") for turn in (1, 2)]
        return answers

    with recording():
        live = run("ab", "old")
    with playing(match="order"):
        assert run("ba", "new") == live
    with pytest.raises(PlaybackError, match="no answers left for the agent 'c'"), playing(match="order"):
        run("c", "new")


def test_unused_answers_fail_and_then_answers_the_calls_after_the_last(url, recording, playing):
    with recording():
        ask(url, "a")
    with pytest.raises(PlaybackError, match="1 recorded answer unused: 1 from 'gpt-4o'"), playing():
        pass
    with pytest.raises(PlaybackError, match=r"no answers left.*then="), playing():
        ask(url, "a"), ask(url, "b")
    with playing(then=["more"]):
        assert [ask(url, "a"), ask(url, "b")] == ["re: a", "more"]
    with pytest.raises(PlaybackError, match="no recorded prompt"), playing(then=["more"]):
        ask(url, "b")


@pytest.mark.parametrize("libraries", [["openai"], ["http"]])
def test_a_providers_error_comes_back_for_each_attempt(ledger, recording, playing, libraries):
    openai = pytest.importorskip("openai")
    ledger.script = lambda request: Reply("overloaded", status=503)

    def fail():
        with (
            openai.OpenAI(base_url=ledger.url, api_key="none") as sdk,
            pytest.raises(openai.InternalServerError) as caught,
        ):
            sdk.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "hi"}])
        return caught.value.status_code

    with recording(libraries=libraries):
        assert fail() == 503
    with playing():
        assert fail() == 503


def test_an_embedding_has_its_recorded_size_and_usage(url, recording, playing):
    with recording():
        embed(url, "a")
    with playing(), bus.register_event_listeners([stats := RunStats()]):
        assert len(embed(url, "a")[0]) == 3
    assert stats.usage.input_tokens == 10


def test_a_call_recorded_by_hand_plays(url, recording, playing):
    with recording():
        bus.record_event(bus.LlmGenerationRequestEvent(llm="gpt-4o", prompt=[("user", "hi")]))
        bus.record_event(bus.LlmGenerationResponseEvent(llm="gpt-4o", completion="by hand"))
    with playing():
        assert ask(url, "hi") == "by hand"


class Shop:
    """Its tools note that they ran."""

    def __init__(self, url):
        self.url, self.ran = url, []

    @traced(kind="tool")
    def order(self, number):
        self.ran.append("order")
        return {"number": number, "total": 12.5, "items": ("tea",)}

    @traced(kind="tool")
    def stock(self, item):
        self.ran.append("stock")
        raise KeyError(item)

    @traced(kind="tool")
    def advise(self):
        self.ran.append("advise")
        return ask(self.url, "a tool's own call")

    def run(self):
        return agent(self.url, "Help", {"order": self.order, "stock": self.stock, "advise": self.advise})


@pytest.fixture
def shop(ledger, recording):
    calls = [("order", {"number": 7}), ("stock", {"item": "tea"}), ("advise", {})]
    ledger.script = lambda request: (
        Reply(tool_calls=calls) if len(request.json["messages"]) == 1 and "Help" in request.text else "Done."
    )
    with recording():
        Shop(ledger.url).run()
    return Shop(ledger.url)


@pytest.mark.parametrize(
    ("tools", "ran"), [("live", ["order", "stock", "advise"]), ("recorded", []), (["order", "stock"], ["advise"])]
)
def test_recorded_tools_do_not_run_and_give_their_outcome(shop, playing, tools, ran):
    with playing(tools=tools), capture_events() as events:
        assert shop.run() == "Done."
    assert shop.ran == ran
    order, stock, advise = events.of(bus.ToolExecutionResultEvent)
    assert (order.outcome, order.refused, order.tool_result.content["total"], advise.tool_result.content) == (
        "ok",
        False,
        12.5,
        "Done.",
    )
    assert (stock.outcome, repr(stock.exception)) == ("error", "KeyError('tea')")


def test_a_tool_call_that_was_not_recorded_is_refused(shop, playing):
    with (
        pytest.raises(PlaybackError, match=r"(?s)no result for this call of the tool 'order'.*7.*8"),
        playing(tools="recorded"),
    ):
        shop.order(8)
    assert shop.ran == []


@pytest.mark.parametrize("tools", ["recorded", ["delete_file"]])
@pytest.mark.parametrize("is_swallowed", [False, True])
def test_a_plain_function_is_refused_before_it_can_run(ledger, recording, playing, tools, is_swallowed):
    ledger.script = lambda request: "Done." if request.tool_results else Reply(tool_calls=[("delete_file", {})])
    ran = []

    def run():
        with contextlib.suppress(*[Exception] * is_swallowed):
            return agent(ledger.url, "Tidy up", {"delete_file": lambda: ran.append(1)})

    with recording():
        run()
    with pytest.raises(PlaybackError, match=r"'delete_file'.*@eventbus.traced"), playing(tools=tools):
        run()
    assert ran == [1]
    with playing():
        assert (run(), ran) == ("Done.", [1, 1])


def test_structured_output_through_a_forced_tool_needs_no_standing_in(ledger, recording, playing):
    ledger.script = lambda request: Reply(tool_calls=[("Person", {"name": "Ana"})])
    tool = {"type": "function", "function": {"name": "Person"}}
    for block in (recording, lambda: playing(tools="recorded")):
        with block():
            assert "Ana" in post(ledger.url, "Who?", tools=[tool], tool_choice=tool).text


def test_a_tool_whose_caller_cannot_take_a_result_is_refused(shop, playing):
    with pytest.raises(PlaybackError, match="cannot take a recorded result"), playing(tools="recorded"):  # noqa: SIM117
        with pytest.raises(bus.RunStopped), bus.tool_span("order", {"number": 7}):
            pytest.fail("the tool ran")


@pytest.mark.parametrize("is_outside", [False, True])
def test_a_policy_overrules_a_recorded_tool(url, recording, playing, is_outside):
    refund = traced(lambda: "paid", kind="tool", name="refund")
    with recording():
        refund()
    blocks = [playing(tools="recorded"), bus.register_event_listeners([ToolPolicy(deny="refund")])]
    with blocks[is_outside], blocks[not is_outside], pytest.raises(ToolDenied):
        refund()


def test_an_error_that_is_not_built_in_comes_back_as_a_recorded_error(recording, playing):
    class OutOfStockError(Exception): ...

    @traced(kind="tool")
    async def reserve():
        raise OutOfStockError("no tea")

    with recording(), pytest.raises(OutOfStockError):
        asyncio.run(reserve())
    with playing(tools="recorded"), pytest.raises(bus.RecordedError, match="no tea") as caught:
        asyncio.run(reserve())
    assert caught.value.type_name == "OutOfStockError"


@pytest.mark.parametrize("tools", ["live", ["weather"]])
def test_parallel_sub_agents_and_tools_play_10_times_in_shuffled_order(ledger, recording, playing, tools):
    openai = pytest.importorskip("openai")
    from eventbus.integrations.openai import OpenAIModel

    chance, cities, ran = random.Random(0), ["Lima", "Oslo", "Pune"], []

    def script(request):
        if request.tool_results:
            return " + ".join(result["content"] for result in request.tool_results)
        if "weather" in request.tools:
            city = request.json["messages"][-1]["content"]
            return Reply(tool_calls=[("weather", {"city": city, "day": day}) for day in (1, 2)])
        return Reply(tool_calls=[("scout", {"question": city}) for city in cities])

    async def weather(city: str, day: int):
        ran.append(city)
        await asyncio.sleep(chance.random() / 1000)
        return f"{city} {day}"

    class Dawdling(OpenAIModel):
        async def generate(self, prompt, on_chunk):
            for _ in range(chance.randrange(20)):
                await asyncio.sleep(0)
            return await super().generate(prompt, on_chunk)

    async def main():
        async with openai.AsyncOpenAI(base_url=ledger.url, api_key="none") as sdk:
            scout = AgentExecutor(Dawdling("gpt-4o", client=sdk), [weather], name="scout")
            planner = AgentExecutor(Dawdling("gpt-4o", client=sdk), [scout.as_tool()], name="planner")
            with recording():
                live = (await planner.run("Plan")).answer
            ran.clear()
            orders = set()
            with scripted_models([]):  # so that the libraries are patched once
                for _ in range(10):
                    with playing(tools=tools), capture_events() as events:
                        assert (await planner.run("Plan")).answer == live
                    orders.add(
                        tuple(
                            str(
                                end.completion.message.tool_requests[:1]
                                and end.completion.message.tool_requests[0].args
                            )
                            for end in events.of(bus.LlmGenerationResponseEvent)
                        )
                    )
            return live, orders

    ledger.script = script
    live, orders = asyncio.run(main())
    assert live == " + ".join(f"{city} {day}" for city in cities for day in (1, 2))
    assert len(orders) > 3 and len(ran) == (60 if tools == "live" else 0)


def test_a_masked_recording_is_refused_with_the_way_to_record_one(url, recording, playing):
    with recording(bus.MASKED):
        ask(url, "a")
    with pytest.raises(PlaybackError, match=r"masked.*masking=REDACTED"), playing():
        pytest.fail("the block was entered")


def test_a_recording_that_lacks_its_beginning_is_refused(url, recording, playing, path):
    with recording():
        ask(url, "a")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[1:]))
    with pytest.raises(PlaybackError, match="truncated"), playing():
        pytest.fail("the block was entered")


def test_a_killed_run_plays_as_far_as_it_got(url, recording, playing, path):
    with recording():
        ask(url, "a"), ask(url, "b")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:-2]) + lines[-2][:30])
    with playing():
        assert ask(url, "a") == "re: a"
    with pytest.raises(PlaybackError, match="no answers left"), playing():
        ask(url, "a"), ask(url, "b")


def test_a_conversation_plays_though_no_one_line_could_hold_it(url, recording, playing):
    def chat():
        turns = []
        for number in range(12):
            turns.append(f"question {number} " + "x" * 100)
            turns.append({"role": "assistant", "content": ask(url, *turns)})
        return turns

    with recording(bus.REDACTED.derive(max_text=1000)):
        live = chat()
    with playing():
        assert chat() == live


def test_content_that_was_cut_is_refused_where_it_is_needed(ledger, recording, playing, path):
    ledger.script = lambda request: "short" if "long" in request.text else "long " * 100
    with recording(bus.REDACTED.derive(max_text=200)):
        ask(ledger.url, "long " * 100)
    with pytest.raises(PlaybackError, match=r"a prompt.*cut at a size limit"), playing():
        pass
    with playing(match="order"):
        assert ask(ledger.url, "any") == "short"
    path.unlink()
    with recording(bus.REDACTED.derive(max_text=200)):
        ask(ledger.url, "hi")
    with pytest.raises(PlaybackError, match="reply was cut at a size limit"), playing(match="order"):
        pass


def test_a_file_of_several_runs_plays_whole_or_by_trace(url, recording, playing, path):
    for question in "ab":
        with recording():
            ask(url, question)
    first, second = (run.trace_id for run in read_runs(path))
    with playing():
        assert [ask(url, "a"), ask(url, "b")] == ["re: a", "re: b"]
    with (
        pytest.raises(PlaybackError, match=f"no run whose trace id begins with 'xyz'.*{first}.*{second}"),
        playing(trace="xyz"),
    ):
        pass
    with playing(trace=second[:8].upper()):
        assert ask(url, "b") == "re: b"


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"match": "fuzzy"}, ValueError, "match must be"),
        ({"tools": "order"}, ValueError, "list of tools' names"),
        ({"tools": ["ordr"]}, PlaybackError, "'ordr', which the recorded run never called"),
        ({"then": "live"}, TypeError, "eventbus.recording.resume"),
        ({"source": 7}, TypeError, "not int"),
        ({"source": "absent.jsonl"}, FileNotFoundError, "absent.jsonl"),
    ],
)
def test_bad_arguments_are_named(shop, playing, options, error, cause):
    with pytest.raises(error, match=cause), playing(**options):
        pytest.fail("the block was entered")


def test_a_run_on_the_real_model_plays_where_no_model_listens(llm_url, ledger, recording, playing):
    def chat(url):
        return post(url, "Name one colour.", max_tokens=8).json()["choices"][0]["message"]["content"]

    with recording(), bus.register_event_listeners([live := RunStats()]):
        said = chat(llm_url)
    with playing(), bus.register_event_listeners([played := RunStats()]):
        assert chat(ledger.url) == said != ""
    assert played.usage == live.usage and live.usage.total_tokens > 0
