"""What is particular to LiteLLM."""

import asyncio
import contextlib
import inspect
import pickle
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.drivers.litellm import CLAUDE, GEMINI, GPT, ask, route, router
from tests.adapters.run import Run
from tests.ledger import Reply, Request
from tests.ledger_formats import FORMATS
from tests.support import run_program

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore::UserWarning:pydantic")]
EMBEDDER = "openai/text-embedding-3-small"
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def litellm():
    return pytest.importorskip("litellm")


@pytest.fixture(autouse=True)
def observed(litellm, nothing_logged):
    with bus.instrument(libraries=["litellm"]):
        yield


def finish(result):
    """The result of any call style, with a stream read to its end."""

    async def awaited():
        value = await result
        return [item async for item in value] if hasattr(value, "__anext__") else value

    if inspect.isawaitable(result):
        return asyncio.run(awaited())
    return list(result) if hasattr(result, "__next__") else result


def failing(model_word, status=500):
    return lambda request: Reply(status=status if model_word in request.model else 200)


def reply_in(run):
    [end] = run.of(bus.LlmGenerationResponseEvent)
    return end.completion


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["completion", "acompletion", "responses", "aresponses"])
@pytest.mark.parametrize(("model", "provider"), [(GPT, "openai"), (CLAUDE, "anthropic"), (GEMINI, "gcp.gemini")])
def test_every_call_style_gives_the_reply_and_its_whole_usage(litellm, ledger, model, provider, name, stream):
    ledger.script = lambda request: Reply("one two", [("search", {"q": "x"})], input_tokens=30, cached_tokens=20)
    tool = {"name": "search", "parameters": {"type": "object", "properties": {}}}
    if "completion" in name:
        request = {"messages": ask("hi"), "tools": [{"type": "function", "function": tool}]}
    else:
        request = {"input": "hi", "tools": [{"type": "function", **tool}]}
    options = {} if not stream else WITH_USAGE if "completion" in name else {"stream": True}
    with Run().listening() as run:
        finish(getattr(litellm, name)(**request, **route(ledger.url, model), **options))

    [start], reply = run.of(bus.LlmGenerationRequestEvent), reply_in(run)
    assert start.llm == bus.LlmModel(model.partition("/")[2], provider)
    assert (str(start.prompt), [tool.name for tool in start.prompt.tools]) == ("hi", ["search"])
    assert (str(reply), reply.model_id) == ("one two", start.llm.model_id)
    assert [(call.name, call.args) for call in reply.message.tool_requests] == [("search", {"q": "x"})]
    assert (run.totals, reply.token_usage.cached_tokens, reply.reported_cost) == (ledger.totals, 20, None)
    assert "".join(event.chunk for event in run.of(bus.ConversationMessageStreamChunkEvent)) == "one two" * stream
    assert run.outcomes(bus.EndSpanEvent) == ["ok"]


@pytest.mark.parametrize("name", ["embedding", "aembedding"])
def test_an_embedding_is_a_model_call(litellm, ledger, name):
    with Run().listening() as run:
        finish(getattr(litellm, name)(input=["a", "b"], **route(ledger.url, EMBEDDER)))

    [end] = run.of(bus.ModelCallEndEvent)
    assert (end.operation, end.model.model_id, end.output["vectors"]) == ("embeddings", "text-embedding-3-small", 2)
    assert (run.totals, run.stats.model_calls.total) == ((0, 10, 0), 1)


def test_hour_long_cache_writes_are_kept(litellm, ledger, monkeypatch):
    whole, events = FORMATS["messages"](Request("messages", "", b'{"model": "claude-haiku-4-5"}', {}), Reply())
    written = {"ephemeral_5m_input_tokens": 2, "ephemeral_1h_input_tokens": 5}
    for usage in (whole["usage"], (events := list(events))[0]["message"]["usage"]):
        usage.update(cache_creation_input_tokens=7, cache_creation=written)
    monkeypatch.setitem(FORMATS, "messages", lambda request, reply: (whole, events))
    with Run().listening() as run:
        for stream in (False, True):
            finish(litellm.completion(messages=ask("hi"), stream=stream, **route(ledger.url, CLAUDE)))

    for usage in (end.completion.token_usage for end in run.of(bus.LlmGenerationResponseEvent)):
        assert (usage.input_tokens, usage.cache_write_tokens, usage.details) == (17, 7, {"cache_write_1h_tokens": 5})


def test_a_model_with_no_prefix_is_priced_as_its_providers(litellm, ledger):
    stats = bus.listeners.RunStats()
    with Run().listening(stats) as run:
        litellm.completion("claude-haiku-4-5", ask("hi"), api_base=ledger.url, api_key="none")

    assert run.of(bus.LlmGenerationResponseEvent)[0].llm.provider == "anthropic"
    assert stats.cost == Decimal("0.00051")


@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_a_function_that_was_imported_earlier_is_observed(litellm, ledger, name):
    bus.uninstrument()
    early = getattr(litellm, name)
    with bus.instrument(libraries=["litellm"]), Run().listening(Budget(llm_calls=1)) as run:
        finish(early(messages=ask("hi"), **route(ledger.url, CLAUDE)))
        with pytest.raises(BudgetExceeded):
            finish(early(messages=ask("hi"), num_retries=2, **route(ledger.url, CLAUDE)))

    assert run.totals == ledger.totals == (1, 10, 100)
    assert getattr(litellm, name) is early


def test_its_functions_can_still_be_sent_to_a_process_pool(litellm):
    assert pickle.loads(pickle.dumps(litellm.completion)) is litellm.completion


def test_litellms_estimate_of_a_streams_usage_is_not_reported_as_the_providers(litellm, ledger):
    with Run().listening() as run:
        finish(litellm.completion(messages=ask("hi"), stream=True, **route(ledger.url, GPT)))

    assert (reply_in(run).token_usage, run.stats.calls_missing_usage) == (None, 1)


@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "streamed"])
def test_a_reply_from_the_cache_costs_nothing_also_under_a_framework(litellm, ledger, monkeypatch, options):
    monkeypatch.setattr(litellm, "cache", litellm.Cache())
    monkeypatch.setattr(litellm.cache, "get_cache_key", lambda **request: "the same for a stream")
    litellm.completion(messages=ask("hi"), **route(ledger.url, CLAUDE))
    ledger.reset()
    with Run().listening() as run, bus.llm_span("m", "hi") as framework:
        finish(litellm.completion(messages=ask("hi"), **route(ledger.url, CLAUDE), **options))
        framework.set_result(bus.LlmCompletion("cached", bus.TokenUsage(10, 100)))

    assert (ledger.calls, run.totals, run.stats.calls_missing_usage) == (0, (1, 0, 0), 0)


@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_each_attempt_of_a_router_is_a_call_to_its_own_model(ledger, name, options):
    ledger.script = failing("gpt")
    with Run().listening() as run:
        finish(getattr(router(ledger.url, GPT, CLAUDE, num_retries=0), name)("0", ask("hi"), **options))

    ends = run.of(bus.LlmGenerationResponseEvent)
    assert [(end.llm.provider, end.outcome) for end in ends] == [("openai", "error"), ("anthropic", "ok")]
    assert run.totals[1:] == ledger.totals[1:] == (10, 100)


@pytest.mark.above_floor  # older releases cannot read such a stream without `await`
@pytest.mark.parametrize("options", [{}, WITH_USAGE], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_a_call_with_its_own_fallbacks_is_billed_to_the_model_that_answered(litellm, ledger, name, options):
    ledger.script = failing("gpt", 400)
    request = {"messages": ask("hi"), "fallbacks": [route(ledger.url, CLAUDE)], **route(ledger.url, GPT)}
    with Run().listening() as run:
        finish(getattr(litellm, name)(**request, **options))

    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert (end.outcome, end.llm.provider, end.completion.model_id) == ("ok", "anthropic", "claude-haiku-4-5")
    assert run.totals == ledger.totals


@pytest.mark.parametrize("name", ["completion", "acompletion", "responses", "aresponses", "embedding", "aembedding"])
def test_a_router_neither_retries_a_refusal_nor_blames_a_deployment(ledger, name):
    models = [EMBEDDER] * 2 if "embedding" in name else [GPT, CLAUDE]
    routed = getattr(router(ledger.url, *models, num_retries=2, allowed_fails=0, cooldown_time=600), name)
    request = {"messages": ask("hi")} if "completion" in name else {"input": "hi"}
    with Run().listening(Budget(tokens=0)) as run, pytest.raises(BudgetExceeded):
        finish(routed(model="0", **request))

    assert ([end.refused for end in run.of(bus.EndSpanEvent)], ledger.requests) == ([True], [])
    finish(routed(model="0", **request))
    assert [sent.model for sent in ledger.requests] == [models[0].partition("/")[2]]


@pytest.mark.parametrize("way", ["router", "fallbacks", "retries"])
@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_a_cancellation_between_attempts_reaches_the_caller_as_itself(litellm, ledger, name, way):
    token = bus.CancellationToken()

    def fail_and_cancel(request):
        token.cancel()
        return Reply(status=400)

    ledger.script = fail_and_cancel
    with Run().listening(token) as run, pytest.raises(bus.RunCancelled):
        if way == "router":
            finish(getattr(router(ledger.url, GPT, CLAUDE), name)("0", ask("hi")))
        else:
            extra = {"num_retries": 3} if way == "retries" else {"fallbacks": [route(ledger.url, CLAUDE)] * 2}
            finish(getattr(litellm, name)(messages=ask("hi"), **route(ledger.url, GPT), **extra))

    assert len(ledger.requests) == 1
    assert run.stats.llm_calls.refused <= 1
    run.assert_each_span_ended_once()


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("name", ["completion", "acompletion"])
def test_a_cancellation_stops_a_stream_and_starts_no_fallback(litellm, ledger, name, is_routed):
    ledger.script = lambda request: Reply("word " * 2000, pause=0.01)
    token = bus.CancellationToken()
    cancelling = bus.GenericEventListener(
        bus.ConversationMessageStreamChunkEvent,
        lambda event: len(run.of(type(event))) == 3 and token.cancel(),
    )
    owner, model = (router(ledger.url, GPT, CLAUDE), {"model": "0"}) if is_routed else (litellm, route(ledger.url, GPT))
    with Run().listening(cancelling, token) as run, pytest.raises(bus.RunCancelled):
        finish(getattr(owner, name)(messages=ask("hi"), stream=True, **model))

    assert (len(ledger.requests), run.outcomes(bus.EndSpanEvent)) == (1, ["cancelled"])
    assert str(reply_in(run)).startswith("word word")


def test_an_error_while_the_caller_handles_a_refusal_is_not_taken_for_it(litellm, ledger):
    ledger.script = lambda request: Reply(status=400)
    try:
        raise bus.RunCancelled
    except bus.RunCancelled:
        with Run().listening(), pytest.raises(litellm.BadRequestError):
            litellm.completion(messages=ask("hi"), **route(ledger.url, CLAUDE))


def test_a_stream_is_still_litellms_and_its_readers_calls_are_their_own(litellm, ledger):
    with Run().listening() as run:
        stream = litellm.completion(messages=ask("hi"), **route(ledger.url, GPT), **WITH_USAGE)
        assert isinstance(stream, litellm.CustomStreamWrapper)
        next(stream)
        litellm.completion(messages=ask("aside"), **route(ledger.url, GPT))
        bus.uninstrument()
        list(stream)

    assert [end.span.parent_span_id for end in run.of(bus.EndSpanEvent)] == [None, None]
    assert run.totals == ledger.totals == (2, 20, 200)


@pytest.mark.parametrize("has_usage", [True, False], ids=["at its usage", "at its first word"])
@pytest.mark.parametrize("name", ["completion", "acompletion"])
@pytest.mark.parametrize("model", [GPT, CLAUDE, GEMINI])
def test_a_stream_whose_variable_outlives_the_block_is_settled_in_it(litellm, ledger, model, name, has_usage):
    ledger.script = lambda request: Reply("one two") if has_usage else Reply("word " * 2000, pause=0.01)

    async def leave_early():
        with Run().listening() as run:
            stream = getattr(litellm, name)(messages=ask("hi"), **route(ledger.url, model), **WITH_USAGE)
            stream = await stream if name == "acompletion" else stream
            while True:
                chunk = await anext(stream) if name == "acompletion" else next(stream)
                if not has_usage or getattr(chunk, "usage", None):
                    break
        return run, stream

    run, _ = asyncio.run(leave_early())
    assert run.outcomes(bus.EndSpanEvent) == ["ok" if has_usage else "cancelled"]
    assert (run.totals == ledger.totals, run.stats.calls_missing_usage) == (has_usage, not has_usage)


def test_a_batchs_threads_report_to_the_block(litellm, ledger):
    with Run().listening() as run:
        litellm.batch_completion(messages=[ask("a"), ask("b"), ask("c")], **route(ledger.url, CLAUDE))

    assert run.totals == ledger.totals == (3, 30, 300)


def test_a_bad_call_raises_what_it_would_anyway(litellm):
    def error_of(call):
        with pytest.raises(Exception) as caught, contextlib.redirect_stdout(None):
            call()
        return type(caught.value)

    for call in (litellm.completion, lambda: litellm.completion("nobody/knows", 7), lambda: litellm.embedding(None)):
        unheard = error_of(call)
        with Run().listening() as run:
            assert error_of(call) is unheard
        assert "ok" not in run.outcomes(bus.EndSpanEvent)


def test_a_hosted_search_is_counted(litellm, ledger, searching):
    with Run().listening() as run:
        litellm.responses("hi", **route(ledger.url, GPT))

    reply = reply_in(run)
    assert ([call.name for call in reply.hosted_tool_calls], reply.token_usage.details) == (["web_search"], searching)


def test_a_race_of_models_passes_a_refusal_on(litellm, ledger):
    racing = litellm.Router([{"model_name": name, "litellm_params": route(ledger.url, GPT)} for name in "ab"])
    with Run().listening(Budget(llm_calls=0)), pytest.raises(BudgetExceeded):
        finish(racing.abatch_completion_fastest_response("a, b", ask("hi")))
    with Run().listening() as run:
        assert finish(racing.abatch_completion_fastest_response("a", ask("hi"))).choices
    assert run.totals == ledger.totals == (1, 10, 100)


def test_the_pool_that_asks_all_models_reports_once_threads_inherit(litellm, ledger):
    with bus.propagate_to_threads(), Run().listening() as run:
        litellm.batch_completion_models_all_responses(models=[GPT, GPT], messages=ask("a"), **route(ledger.url, GPT))
    assert run.totals == ledger.totals == (2, 20, 200)


def messages_call(litellm, entry, url, model, **options):
    create = litellm.anthropic.messages.acreate if entry == "acreate" else litellm.anthropic_messages
    return finish(create(max_tokens=50, messages=ask("hi"), **route(url, model), **options))


@pytest.mark.parametrize("entry", ["acreate", "anthropic_messages"])
@pytest.mark.parametrize("model", [CLAUDE, GPT], ids=["rust-core", "bridged"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.above_floor  # there, these streams import the whole of LiteLLM's proxy
def test_the_messages_api_is_guarded_and_counted_once(litellm, ledger, entry, model, stream):
    with Run().listening(Budget(llm_calls=1)) as run:
        messages_call(litellm, entry, ledger.url, model, stream=stream)
        with pytest.raises(BudgetExceeded):
            messages_call(litellm, entry, ledger.url, model, stream=stream)
    assert run.totals == ledger.totals == (1, 10, 100)
    assert run.stats.calls_missing_usage == 0
    assert str(run.of(bus.LlmGenerationResponseEvent)[0].completion) == "It is sunny in Lima."
    run.assert_each_span_ended_once()


@pytest.mark.parametrize("name", ["ocr", "aocr"])
def test_ocr_is_guarded(litellm, ledger, name):
    document = {"type": "image_url", "image_url": "data:image/png;base64,iVBORw0KGgo="}
    with Run().listening(Budget(tokens=0)) as run, pytest.raises(BudgetExceeded):
        finish(getattr(litellm, name)(document=document, **route(ledger.url, "mistral/mistral-ocr-latest")))
    assert run.stats.model_calls.refused == 1


COLLECTING_AS_A_BLOCK_OPENS = """
    import contextvars, gc, sys
    from tests.offline import go_offline
    go_offline()
    import litellm, eventbus as bus
    from tests.adapters.drivers.litellm import GPT, ask, route

    def is_heard(allocations):
        for number in range(8):
            contextvars.ContextVar("other").set(number)
        block = bus.register_event_listeners([[].append])
        gc.set_threshold(gc.get_count()[0] + allocations)
        gc.enable()
        with block:
            gc.disable()
            return contextvars.copy_context().run(bus.has_listeners)

    def stream():
        return litellm.completion(messages=ask("hi"), stream=True, **route(sys.argv[1], GPT))

    bus.instrument(libraries=["litellm"]).undo()
    gc.disable()
    heard = 0
    for allocations in range(40):
        gc.collect(0)
        cycle = [stream()]
        cycle.append(cycle)
        del cycle
        heard += contextvars.Context().run(is_heard, allocations)
    litellm.kept_until_exit = stream()
    print(heard)
"""


def test_a_stream_that_is_collected_as_a_block_opens_leaves_the_context_whole(ledger):
    assert run_program(COLLECTING_AS_A_BLOCK_OPENS, ledger.url, timeout=240) == "40"
