import asyncio
import gc

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded, Price, RunStats, ToolDenied, ToolPolicy
from tests.adapters.driver import WEATHER, lookup
from tests.adapters.drivers import google_genai as driver
from tests.adapters.run import Run
from tests.ledger import Reply

genai = pytest.importorskip("google.genai")
ASK = {"model": driver.MODEL, "contents": "Weather?"}


@pytest.fixture
def run(nothing_logged):
    with bus.instrument(libraries=["google-genai"]), Run().listening() as run:
        yield run
    run.assert_each_span_ended_once()


@pytest.fixture
def client(ledger):
    with driver.client(ledger.url) as client:
        yield client


def in_loop(client, work):
    async def main():
        try:
            return await work(client.aio)
        finally:
            await client.aio.aclose()

    return asyncio.run(main())


def reply_in(run):
    [end] = run.of(bus.LlmGenerationResponseEvent)
    return end.completion


def piece(*parts, usage=None, **candidate):
    return {"candidates": [{"content": {"role": "model", "parts": parts}, **candidate}], "usageMetadata": usage or {}}


@pytest.mark.parametrize("is_streamed", [False, True])
def test_thinking_and_the_cache_are_counted_once(client, ledger, run, is_streamed):
    ledger.script = lambda request: Reply(reasoning_tokens=60, cached_tokens=4, model="gemini-2.5-flash-001")
    list(client.models.generate_content_stream(**ASK)) if is_streamed else client.models.generate_content(**ASK)

    reply = reply_in(run)
    assert reply.token_usage == bus.TokenUsage(10, 100, cached_tokens=4, reasoning_tokens=60)
    assert (str(reply), reply.model_id, reply.finish_reason) == ("It is sunny in Lima.", "gemini-2.5-flash-001", "STOP")
    assert run.events[-1].llm == bus.LlmModel("gemini-2.5-flash", "gcp.gemini")


def test_the_prompt_has_its_roles_tools_and_output_cap(client, ledger, run):
    ledger.script = driver.Models().story
    config = {"tools": [lookup], "system_instruction": "Be brief.", "max_output_tokens": 50, "top_p": 0.5}
    client.models.generate_content(model=driver.MODEL, contents="canary-question", config=config)

    start = run.of(bus.LlmGenerationRequestEvent)[-1]
    system, _, call, answer = start.prompt.messages
    assert [message.role for message in start.prompt.messages] == ["system", "user", "assistant", "tool"]
    assert (system.content, [tool.name for tool in start.prompt.tools]) == ("Be brief.", ["lookup"])
    assert start.prompt.tools[0].parameters
    assert (start.max_output_tokens, start.prompt.generation_config["top_p"]) == (50, 0.5)
    [tool] = run.of(bus.ToolExecutionStartEvent)
    assert (call.tool_requests, answer.tool_result.content) == ((tool.tool_request,), {"result": WEATHER})


@pytest.mark.parametrize(("model", "searches"), [("gemini-2.5-flash", 1), ("gemini-3-flash-preview", 2)])
def test_all_that_is_billed_is_read(client, ledger, run, model, searches):
    usage = {"promptTokenCount": 50, "toolUsePromptTokenCount": 7, "thoughtsTokenCount": 3, "candidatesTokenCount": 5}
    usage |= {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 40}], "trafficType": "ON_DEMAND_FLEX"}
    parts = {"text": "Hm.", "thought": True}, {"text": "Sun"}
    body = piece(*parts, usage=usage, finishReason="STOP", groundingMetadata={"webSearchQueries": ["a", "b"]})
    body["candidates"].append({"index": 1, "content": {"parts": [{"text": "Rain"}]}, "finishReason": "STOP"})
    ledger.script = lambda request: Reply(raw=body)
    client.models.generate_content(model=model, contents="Weather?")

    reply = reply_in(run)
    details = {"input_audio_tokens": 40, "web_searches": searches}
    assert reply.token_usage == bus.TokenUsage(
        50, 8, reasoning_tokens=3, details=details
    )  # a search's results are free
    assert (str(reply), reply.reasoning, reply.service_tier) == ("Sun", "Hm.", "flex")
    assert [str(message) for message in reply.alternatives] == ["Rain"]
    assert [call.name for call in reply.hosted_tool_calls] == ["google_search"]


@pytest.mark.parametrize(
    ("body", "usage"),
    [
        ({"promptFeedback": {"blockReason": "SAFETY"}, "usageMetadata": {"promptTokenCount": 9}}, bus.TokenUsage(9, 0)),
        (piece({"text": "Sun"}, finishReason="STOP"), None),
        (piece({"text": "Sun"}, finishReason="STOP", usage={"promptTokenCount": 9, "thoughtsTokenCount": -1}), None),
    ],
)
def test_usage_is_right_or_unknown(client, ledger, run, body, usage):
    ledger.script = lambda request: Reply(raw=body)
    client.models.generate_content(**ASK)
    assert reply_in(run).token_usage == usage


def test_usage_that_follows_the_finish_is_counted_before_the_caller_sees_it(client, ledger, run):
    late = {"usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 4}}
    ledger.script = lambda request: Reply(raw=[piece({"text": "Sun"}, finishReason="STOP"), late])
    stream = client.models.generate_content_stream(**ASK)

    assert next(stream).text == "Sun"
    assert run.totals == (1, 9, 4)
    assert len(list(stream)) == 1


def test_an_error_inside_a_stream_leaves_the_output_unknown(client, ledger, run):
    so_far = piece({"text": "Sun"}, usage={"promptTokenCount": 9, "candidatesTokenCount": 1})
    ledger.script = lambda request: Reply(raw=[so_far, {"error": {"code": 500, "message": "lost"}}])
    with pytest.raises(genai.errors.ServerError):
        list(client.models.generate_content_stream(**ASK))

    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["error"]
    assert (str(reply_in(run)), reply_in(run).token_usage) == ("Sun", bus.TokenUsage(9, None))


def test_cancelling_stops_a_stream_at_its_next_chunk(client, run):
    token = bus.CancellationToken()
    with bus.register_event_listeners([token]), pytest.raises(bus.RunCancelled):
        for _ in client.models.generate_content_stream(**ASK):
            token.cancel()
    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["cancelled"]


def test_a_retry_is_reported_in_one_call(ledger, run):
    ledger.script = lambda request: Reply(status=503 if len(ledger.requests) < 3 else 200)
    with driver.client(ledger.url, retry_options={"attempts": 3, "initial_delay": 0.001, "jitter": 0.001}) as client:
        client.models.generate_content(**ASK)
        ledger.reset()
        in_loop(client, lambda aio: aio.models.generate_content(**ASK))

    assert [(retry.attempt, retry.exception.code) for retry in run.of(bus.RetryEvent)] == [(1, 503), (2, 503)] * 2
    assert run.totals == (2, 20, 200)


def test_embeddings_are_model_calls_and_counting_tokens_is_none(client, ledger, run):
    client.models.embed_content(model="gemini-embedding-001", contents=["a", "b"])
    in_loop(client, lambda aio: aio.models.embed_content(model="gemini-embedding-001", contents="c"))
    assert (run.stats.model_calls.total, run.totals) == (2, (0, ledger.input_tokens, 0))
    assert [start.input for start in run.of(bus.ModelCallStartEvent)] == [["a", "b"], ["c"]]

    ledger.script = lambda request: Reply(raw={"totalTokens": 3})
    client.models.count_tokens(**ASK)
    assert len(run.events) == 4


def test_vertex_embeddings_are_counted_and_a_video_is_a_gap(ledger, run):
    vector = {"embeddings": {"values": [0.5], "statistics": {"token_count": 4}}}
    with genai.Client(vertexai=True, api_key="none", http_options={"base_url": ledger.url}) as client:
        ledger.script = lambda request: Reply(raw={"predictions": [vector, vector]})
        client.models.embed_content(model="text-embedding-005", contents=["a", "b"])
        ledger.script = lambda request: Reply(raw={"name": "operations/1"})
        client.models.generate_videos(model="veo-3.0-generate-001", source={"prompt": "A llama"})

    ends = [(end.operation, end.model.provider, end.token_usage) for end in run.of(bus.ModelCallEndEvent)]
    assert ends == [("embeddings", "gcp.vertex_ai", bus.TokenUsage(8, 0)), ("video", "gcp.vertex_ai", None)]
    assert run.stats.calls_missing_usage == 1


def test_each_of_several_functions_has_its_span_and_its_own_error(client, ledger, run):
    async def fail(city: str) -> str:
        raise LookupError(city)

    calls = [("fail", {"city": "Oslo"}), ("lookup", {"city": "Lima"})]
    ledger.script = lambda request: "done" if request.tool_results else Reply(tool_calls=calls)
    in_loop(client, lambda aio: aio.models.generate_content(**ASK, config={"tools": [fail, lookup]}))

    ends = [(end.tool.name, end.outcome, type(end.exception)) for end in run.of(bus.ToolExecutionResultEvent)]
    assert ends == [("fail", "error", LookupError), ("lookup", "ok", type(None))]
    assert len(ledger.requests[-1].tool_results) == 2


def test_a_refusal_inside_a_function_is_not_shown_to_the_model(client, ledger, run):
    def research(topic: str) -> str:
        with bus.register_event_listeners([Budget(llm_calls=0)]):
            return client.models.generate_content(**ASK).text

    ledger.script = lambda request: Reply(tool_calls=[("research", {"topic": "rain"})])
    with pytest.raises(BudgetExceeded):
        client.models.generate_content(**ASK, config={"tools": [research]})
    assert (ledger.calls, run.outcomes(bus.ToolExecutionResultEvent)) == (1, ["cancelled"])


def ask_in_style(client, style, **config):
    """One question, by `models` or a chat, whole or streamed, plain or async."""
    config["tools"] = [lookup]

    def send(api):
        if "chat" in style:
            chat = api.chats.create(model=driver.MODEL, config=config)
            return (chat.send_message_stream if "stream" in style else chat.send_message)("Weather?")
        generate = api.models.generate_content_stream if "stream" in style else api.models.generate_content
        return generate(**ASK, config=config)

    async def send_async(aio):
        reply = await send(aio)
        return [piece async for piece in reply] if "stream" in style else reply

    return in_loop(client, send_async) if "async" in style else list(send(client))


STYLES = [f"{a} {b} {c}" for a in ("models", "chat") for b in ("whole", "stream") for c in ("plain", "async")]
BY_HAND = {"tools": [lookup], "automatic_function_calling": {"disable": True}}


def ask_for_lookup(request):
    return "done" if request.tool_results else Reply(tool_calls=[("lookup", {"city": "Lima"})])


@pytest.mark.parametrize("style", STYLES)
def test_the_model_is_told_of_a_denial_only_where_the_library_runs_the_function(client, ledger, run, style):
    ledger.script = ask_for_lookup
    with bus.register_event_listeners([ToolPolicy(deny="lookup")]):
        ask_in_style(client, style, automatic_function_calling={"maximum_remote_calls": 2})
    assert "denied" in str(ledger.requests[-1].tool_results)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("automatic", [{"disable": True}, {"maximum_remote_calls": 1}], ids=["off", "last"])
def test_a_function_that_is_left_to_the_application_is_judged_in_the_reply(client, ledger, run, style, automatic):
    ledger.script = ask_for_lookup
    with bus.register_event_listeners([ToolPolicy(deny="lookup")]), pytest.raises(ToolDenied):
        ask_in_style(client, style, automatic_function_calling=automatic)


def test_an_automatic_loop_that_is_still_alive_does_not_speak_for_a_later_call(client, ledger, run):
    ledger.script = ask_for_lookup
    unfinished = client.models.generate_content_stream(**ASK, config={"tools": [lookup]})
    next(unfinished)
    with bus.register_event_listeners([ToolPolicy(deny="lookup")]), pytest.raises(ToolDenied):
        client.models.generate_content(**ASK, config=BY_HAND)
    unfinished.close()


def test_an_automatic_loop_does_not_speak_for_a_call_inside_its_function(client, ledger, run):
    def research(topic: str) -> str:
        ledger.script = ask_for_lookup
        return client.models.generate_content(**ASK, config=BY_HAND).text

    ledger.script = lambda request: Reply(tool_calls=[("research", {"topic": "rain"})])
    with bus.register_event_listeners([ToolPolicy(deny="lookup")]), pytest.raises(ToolDenied):
        client.models.generate_content(**ASK, config={"tools": [research, lookup]})


def test_an_unknown_function_is_reported(client, ledger, run):
    ledger.script = lambda request: Reply(tool_calls=[("guess", {})])
    with pytest.raises(KeyError):
        client.models.generate_content(**ASK, config={"tools": [lookup]})
    assert (run.stats.tools_not_found, run.stats.tool_calls.total) == (1, 0)


INTERACTION = {
    "id": "i1",
    "status": "completed",
    "model": driver.MODEL,
    "usage": {"total_input_tokens": 9, "total_output_tokens": 4, "total_thought_tokens": 20},
}
CALL = {"type": "function_call", "id": "c1", "name": "lookup", "arguments": {}}
STEPS = [{"type": "model_output", "content": [{"type": "text", "text": "Sun"}]}, CALL | {"arguments": {"city": "Lima"}}]
EVENTS = [
    {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
    {"event_type": "step.delta", "index": 0, "delta": {"type": "text", "text": "Sun"}},
    {"event_type": "step.start", "index": 1, "step": CALL},
    {"event_type": "step.delta", "index": 1, "delta": {"type": "arguments_delta", "arguments": '{"city": "Lima"}'}},
    {"event_type": "interaction.completed", "interaction": INTERACTION},
]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_an_interaction_is_a_call(client, ledger, run, is_streamed, is_async):
    ledger.script = lambda request: Reply(raw=EVENTS if is_streamed else INTERACTION | {"steps": STEPS})
    ask = {"model": driver.MODEL, "input": "Weather?", "stream": is_streamed}

    async def create(aio):
        reply = await aio.interactions.create(**ask)
        return [event async for event in reply] if is_streamed else reply

    reply = in_loop(client, create) if is_async else client.interactions.create(**ask)
    assert len(list(reply)) == len(EVENTS) if is_streamed else reply.id == "i1"
    assert reply_in(run).token_usage == bus.TokenUsage(9, 24, reasoning_tokens=20)
    assert reply_in(run).message == bus.Message("Sun", "assistant", [bus.ToolRequest("lookup", {"city": "Lima"}, "c1")])
    assert str(run.events[0].prompt.messages[0]) == "Weather?"


def test_an_interaction_is_guarded_and_ends_when_it_is_closed_or_dropped(client, ledger, run):
    ledger.script = lambda request: Reply(raw=EVENTS)
    ask = {"model": driver.MODEL, "input": "Weather?", "stream": True}
    with client.interactions.create(**ask) as stream:
        next(stream)
    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["cancelled"]
    client.interactions.create(**ask)
    gc.collect()
    assert run.stats.llm_calls.cancelled == run.stats.calls_missing_usage == 2
    with bus.register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        client.interactions.create(**ask)
    assert ledger.calls == 2


def test_grounding_with_maps_shows_as_a_gap(client, ledger, run):
    grounding = {"groundingChunks": [{"maps": {"title": "Lima"}}]}
    body = piece({"text": "Sun"}, usage={"promptTokenCount": 50}, finishReason="STOP", groundingMetadata=grounding)
    ledger.script = lambda request: Reply(raw=body)
    with bus.register_event_listeners([stats := RunStats(prices={driver.MODEL: Price(1, 1)})]):
        client.models.generate_content(**ASK)
    assert (stats.usage.details, stats.calls_partly_priced) == ({"maps_groundings": 1}, 1)


def test_the_prompt_says_whether_the_call_streams(client, run):
    client.models.generate_content(**ASK)
    list(client.models.generate_content_stream(**ASK))
    assert [start.prompt.generation_config for start in run.of(bus.LlmGenerationRequestEvent)] == [
        None,
        {"stream": True},
    ]
