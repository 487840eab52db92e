"""A call costs what was paid for it, or the totals say what they lack."""

import io
from contextvars import Context
from decimal import Decimal

import pytest

from eventbus import UNMASKED, ChargeEvent, LlmModel, ModelCallStartEvent, TokenUsage, llm_span, record_event
from eventbus.adapters import provider_of
from eventbus.listeners import Budget, BudgetExceeded, Price, Printer, RunStats
from eventbus.recording import Recorder, read_events
from tests.adapters.sdk_bills import bill, billing, client_of, exactly, gaps, queue, response, tokens
from tests.adapters.sdk_marks import each_api
from tests.adapters.sdk_samples import CHAT, DONE, MESSAGES, RESPONSES, chat_chunk, sse

OPENROUTER = "https://openrouter.ai/api/v1"
ADVISED = tokens(
    MESSAGES,
    1000,
    100,
    iterations=[
        tokens(MESSAGES, 400, 60, type="message"),
        tokens(MESSAGES, 50_000, 2000, type="advisor_message", model="claude-opus-4-6"),
        tokens(MESSAGES, 600, 40, type="message"),
    ],
)
FOR_AN_HOUR = {"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}


@pytest.mark.parametrize("api", [CHAT, RESPONSES], ids=["chat", "responses"])
@pytest.mark.parametrize(("tier", "cost"), [("default", "0.225"), ("flex", "0.1125"), ("priority", "0.45")])
def test_the_tier_that_served_a_call_sets_its_price(api, tier, cost):
    heard = bill(api, "gpt-5", tokens(api, 100_000, 10_000), service_tier=tier)
    assert heard.response.completion.service_tier == tier
    exactly(heard.stats, cost)


def test_a_stream_has_its_tier_and_groqs_usage():
    last = {**chat_chunk({}, "stop"), "service_tier": "flex", "x_groq": {"usage": tokens(CHAT, 7, 3)}}
    with billing() as heard:
        list(CHAT.create(client_of(CHAT, sse([chat_chunk({"content": "Hi"}), last], DONE)), stream=True))
    completion = heard.response.completion
    assert (completion.service_tier, completion.token_usage) == ("flex", TokenUsage(7, 3))


@pytest.mark.parametrize(
    ("model", "usage", "cost"),
    [
        ("claude-sonnet-4-5", tokens(MESSAGES, 0, 0, **FOR_AN_HOUR), "0.60"),
        ("claude-sonnet-4-5", tokens(MESSAGES, 1000, 100, server_tool_use={"web_search_requests": 5}), "0.0545"),
        ("claude-opus-4-8", tokens(MESSAGES, 1000, 100, speed="standard"), "0.0075"),
        ("claude-opus-4-8", tokens(MESSAGES, 1000, 100, speed="fast", service_tier="standard"), "0.015"),
    ],
)
def test_anthropics_further_quantities_are_priced(model, usage, cost):
    exactly(bill(MESSAGES, model, usage).stats, cost)


def test_audio_tokens_have_their_own_rates():
    details = {"prompt_tokens_details": {"audio_tokens": 600}, "completion_tokens_details": {"audio_tokens": 80}}
    exactly(bill(CHAT, "gpt-audio", tokens(CHAT, 1000, 100, **details)).stats, "0.02552")


def search(action):
    return {"type": "web_search_call", "id": "s", "status": "completed", "action": {"type": action}}


@pytest.mark.parametrize(
    ("fields", "cost"),
    [
        ({"output": [search("search"), search("open_page"), search("search")]}, "0.02225"),
        ({"output": [search("search")] * 2, "tool_usage": {"web_search": {"num_requests": 1}}}, "0.01225"),
        ({"output": [{"type": "file_search_call", "id": "f", "queries": ["q"]}]}, "0.00475"),
    ],
)
def test_openais_hosted_tools_have_their_fees(fields, cost):
    exactly(bill(RESPONSES, "gpt-5", tokens(RESPONSES, 1000, 100), **fields).stats, cost)


@pytest.mark.parametrize(
    ("api", "model", "extra", "fields", "cost"),
    [
        (CHAT, "gpt-5", {}, {"service_tier": "scale"}, "0.00225"),
        (CHAT, "gpt-5", {"prompt_tokens_details": {"audio_tokens": 5}}, {}, "0.00225"),
        (RESPONSES, "gpt-5", {}, {"output": [{"type": "code_interpreter_call", "id": "c"}]}, "0.00225"),
        (RESPONSES, "gpt-5", {}, {"output": [{"type": "image_generation_call", "id": "c"}]}, "0.00225"),
        (MESSAGES, "claude-haiku-4-5", {"service_tier": "priority"}, {}, "0.0015"),
        (MESSAGES, "claude-haiku-4-5", {"inference_geo": "us"}, {}, "0.0015"),
    ],
)
def test_what_has_no_rate_leaves_a_call_partly_priced(api, model, extra, fields, cost):
    stats = bill(api, model, tokens(api, 1000, 100, **extra), **fields).stats
    assert (stats.cost, gaps(stats)) == (Decimal(cost), (0, 0, 1))


def test_an_advisor_is_a_child_under_its_own_model():
    heard = bill(MESSAGES, "claude-haiku-4-5", ADVISED)
    exactly(heard.stats, "0.3015")
    costs = {model: row.cost for model, row in heard.stats.by_model.items()}
    assert costs == {"claude-haiku-4-5": Decimal("0.0015"), "claude-opus-4-6": Decimal("0.3")}
    (child,) = heard.of(ModelCallStartEvent)
    assert (child.operation, child.already_spent) == ("advisor", True)
    assert child.span.parent_span_id == heard.response.span.span_id
    assert (heard.response.completion.token_usage, heard.stats.llm_calls.total) == (TokenUsage(1000, 100), 1)


def test_no_guard_refuses_an_advisor_and_it_counts_once_inside_ones_own_span():
    client = client_of(MESSAGES, {**MESSAGES.body(), "model": "claude-haiku-4-5", "usage": ADVISED})
    budget = Budget(cost="0.001", llm_calls=1)
    with billing(budget) as heard, llm_span("claude-haiku-4-5", "hi"):
        MESSAGES.create(client)
    exactly(heard.stats, "0.3015")
    assert budget.spent.cost == heard.stats.cost


def test_a_streams_advisor_goes_to_the_block_that_opened_it():
    *events, _, stop = MESSAGES.stream()
    last = sse([{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": ADVISED}])

    def read_in_another_request(stream):
        with billing() as other:
            list(stream)
        return other

    with billing() as heard:
        stream = MESSAGES.create(client_of(MESSAGES, [*events, *last, stop]), stream=True)
        assert Context().run(read_in_another_request, stream) == []
    assert heard.stats.usage.total_tokens == 53_100


@pytest.mark.parametrize("declined", [[tokens(MESSAGES, 1000, 10, type="message", model="claude-opus-4-6")], []])
def test_a_fallback_and_the_model_that_declined_each_pay_their_own_rate(declined):
    served = [
        tokens(MESSAGES, 500, 50, type=kind, model="claude-haiku-4-5") for kind in ("message", "fallback_message")
    ]
    usage = tokens(MESSAGES, 1000, 100, iterations=[*declined, *served])
    client = client_of(MESSAGES, {**MESSAGES.body(), "model": "claude-haiku-4-5", "usage": usage})
    with billing() as heard:
        MESSAGES.create(client, model="claude-opus-4-6")
    exactly(heard.stats, "0.00675" if declined else "0.0015")
    assert heard.stats.by_model["claude-haiku-4-5"].cost == Decimal("0.0015")


def test_a_hosted_image_is_a_child_under_the_image_model():
    fields = {
        "output": [{"type": "image_generation_call", "id": "c", "result": "AAAA"}],
        "tools": [{"type": "image_generation", "model": "gpt-image-1"}],
        "tool_usage": {"image_gen": tokens(RESPONSES, 100, 1000)},
    }
    stats = bill(RESPONSES, "gpt-5", tokens(RESPONSES, 1000, 100), **fields).stats
    exactly(stats, "0.04275")
    assert stats.by_model["gpt-image-1"].cost == Decimal("0.0405")


@pytest.mark.parametrize(
    ("extra", "prices", "cost"),
    [
        ({"cost": 0.0123}, None, "0.0123"),
        ({"cost": 0}, None, "0.00225"),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, None, "0.021"),
        ({"cost": -1}, None, "0.00225"),
        ({"cost": 0.0123}, {"openai/gpt-5": Price(1, 1)}, "0.0011"),
    ],
)
def test_the_providers_figure_comes_after_the_users_table_and_before_the_list(extra, prices, cost):
    usage = tokens(CHAT, 1000, 100, **extra)
    exactly(bill(CHAT, "openai/gpt-5", usage, base_url=OPENROUTER, prices=prices).stats, cost)


def test_the_host_names_the_provider_and_is_not_recorded():
    heard = bill(CHAT, "gpt-oss-120b", tokens(CHAT, 10**6, 10**6), base_url="https://api.cerebras.ai/v1")
    assert heard[0].llm == heard.response.llm == LlmModel("gpt-oss-120b", "cerebras")
    exactly(heard.stats, "1.10")
    assert "cerebras.ai" not in str([event.to_tracing_info(masking=UNMASKED) for event in heard])


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://eu.api.openai.com/v1/", "openai"),
        ("https://mine.openai.azure.com/openai/v1", "azure.ai.openai"),
        ("https://mine.services.ai.azure.com/openai/v1", "azure.ai.openai"),
        ("https://mine.services.ai.azure.com/anthropic", "azure.ai.inference"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com", "aws.bedrock"),
        ("https://us-east5-aiplatform.googleapis.com/v1", "gcp.vertex_ai"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "gcp.gemini"),
        ("https://router.huggingface.co/together/v1", "huggingface_together"),
        ("https://router.huggingface.co/v1", "huggingface"),
        ("https://API.X.AI:443/v1", "x_ai"),
        ("https://api.groq.com.example/v1", None),
        ("https://example.com/api.groq.com", None),
        ("https://max.ai", None),
        ("http://[broken", None),
        (None, None),
    ],
)
def test_the_provider_at_a_url(url, provider):
    assert provider_of(url) == provider


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (tokens(CHAT, 100, 10, total_tokens=610), TokenUsage(100, 510, reasoning_tokens=500)),
        (
            tokens(CHAT, 100, 10, total_tokens=610, completion_tokens_details={"reasoning_tokens": 500}),
            TokenUsage(100, 510, reasoning_tokens=500),
        ),
        (
            tokens(CHAT, 100, 510, total_tokens=610, completion_tokens_details={"reasoning_tokens": 500}),
            TokenUsage(100, 510, reasoning_tokens=500),
        ),
        (tokens(CHAT, 100, 10, total_tokens=610, cached_tokens=500), TokenUsage(600, 10, 500)),
        (tokens(CHAT, 100, 10, total_tokens=0, prompt_cache_hit_tokens=64), TokenUsage(100, 10, 64)),
    ],
)
def test_each_token_counts_once_however_the_provider_counts_it(usage, expected):
    assert bill(CHAT, "model", usage).response.completion.token_usage == expected


def malformed(api):
    yield from ("many", [1], tokens(api, -1, 5), tokens(api, 5, "5"), tokens(api, 1.5, 5), tokens(api, True, 5))
    yield tokens(api, 10**400, 5)
    if api is MESSAGES:
        yield tokens(api, 5, 5, cache_read_input_tokens=-3)
        yield tokens(api, 5, 5, server_tool_use={"web_search_requests": "2"})
        yield tokens(api, 5, 5, cache_creation_input_tokens=1, cache_creation={"ephemeral_1h_input_tokens": 2})
        yield tokens(api, 5, 5, output_tokens_details={"thinking_tokens": 6})
        for iterations in ("many", [5], [tokens(api, 5, 5), tokens(api, "5", 5)]):
            yield tokens(api, 5, 5, iterations=iterations)
    else:
        for parts in ({"cached_tokens": 6}, {"cached_tokens": "3"}, {"audio_tokens": 6}):
            yield tokens(api, 5, 5, prompt_tokens_details=parts)
        yield tokens(api, 5, 5, output_tokens_details={"reasoning_tokens": 6})


@each_api
def test_malformed_usage_is_a_gap_and_the_reply_is_kept(api):
    for usage in malformed(api):
        heard = bill(api, "claude-haiku-4-5" if api is MESSAGES else "gpt-5", usage)
        assert (heard.stats.cost, heard.stats.calls_missing_price) == (None, 1), usage
        assert heard.response.outcome == "ok" and str(heard.response.completion), usage


def spend_in_every_way():
    embedding = {"data": [{"embedding": [0.5]}], "usage": {"prompt_tokens": 1_000_000}}
    client_of(CHAT, embedding).embeddings.create(model="text-embedding-3-large", input="private words")
    RESPONSES.create(client_of(RESPONSES, response(service_tier="flex")))
    RESPONSES.create(client_of(RESPONSES, response(service_tier="scale")))
    CHAT.create(client_of(CHAT, {**CHAT.body(), "usage": tokens(CHAT, 1, 1, cost=0.0123)}, base_url=OPENROUTER))
    for model, usage in (("claude-haiku-4-5", ADVISED), ("claude-sonnet-4-5", tokens(MESSAGES, 0, 0, **FOR_AN_HOUR))):
        MESSAGES.create(client_of(MESSAGES, {**MESSAGES.body(), "model": model, "usage": usage}))
    client = client_of(RESPONSES, response(status="queued", usage=None), response())
    client.responses.retrieve(queue(client).id)
    record_event(ChargeEvent(name="search", cost="0.005"))


def test_a_masked_recording_prices_the_same_as_the_live_run(tmp_path):
    with Recorder(tmp_path / "run.jsonl") as recorder, billing(recorder) as heard:
        spend_in_every_way()
    replayed = RunStats()
    for event in read_events(tmp_path / "run.jsonl"):
        replayed(event)
    for stats in (heard.stats, replayed):
        assert (stats.cost, stats.charges, gaps(stats)) == (Decimal("1.054425"), Decimal("0.005"), (0, 0, 1))
    assert replayed.usage == heard.stats.usage
    assert "private words" not in (tmp_path / "run.jsonl").read_text()


def test_a_budget_and_a_printer_see_every_kind_of_spend():
    budget, printed = Budget(cost="1.05"), io.StringIO()
    with billing(budget, Printer(stream=printed)) as heard:
        spend_in_every_way()
        with pytest.raises(BudgetExceeded, match="cost"):
            CHAT.create(client_of(CHAT, CHAT.body()))
    assert budget.spent.cost == heard.stats.cost
    for words in ("text-embedding-3-large", "1,000,000", "advisor", "claude-opus-4-6", "charge search", "0.005"):
        assert words in printed.getvalue()


@pytest.mark.parametrize(
    "model", ["gpt-4o-search-preview", "gpt-4o-mini-search-preview-2025-03-11", "gpt-5-search-api"]
)
@pytest.mark.parametrize("has_table", [False, True])
def test_a_search_models_unreported_fee_shows_as_a_gap(model, has_table):
    stats = bill(CHAT, model, tokens(CHAT, 1000, 100), prices={model: Price(1, 1)} if has_table else None).stats
    assert stats.cost > 0 and gaps(stats) == (0, 0, 1)


@pytest.mark.parametrize(
    ("asked", "served", "tier", "cost", "partly"),
    [
        ("flex", None, "unconfirmed_flex", "0.225", 1),
        ("hush", None, "unconfirmed_tier", "0.225", 1),
        ("flex", "flex", "flex", "0.1125", 0),
        ("priority", "default", "default", "0.225", 0),
        ("auto", None, None, "0.225", 0),
    ],
)
def test_a_tier_that_was_asked_for_and_not_confirmed_shows_as_a_gap(asked, served, tier, cost, partly):
    body = {**CHAT.body(), "model": "gpt-5", "usage": tokens(CHAT, 100_000, 10_000), "service_tier": served}
    with billing() as heard:
        CHAT.create(client_of(CHAT, body), model="gpt-5", service_tier=asked)
    assert heard.response.completion.service_tier == tier
    assert (heard.stats.cost, gaps(heard.stats)) == (Decimal(cost), (0, 0, partly))


def test_xais_own_figure_is_the_cost():
    usage = tokens(CHAT, 100, 10, cost_in_usd_ticks=123_456_789)
    exactly(bill(CHAT, "grok-4", usage, base_url="https://api.x.ai/v1").stats, "0.0123456789")


def test_a_tool_that_groq_ran_leaves_the_call_partly_priced():
    choice = {"message": {"content": "Sunny", "executed_tools": [{"type": "search", "arguments": "{}"}]}}
    groq = "https://api.groq.com/openai/v1"
    stats = bill(CHAT, "openai/gpt-oss-120b", tokens(CHAT, 100, 10), base_url=groq, choices=[choice]).stats
    assert (stats.cost > 0, gaps(stats)) == (True, (0, 0, 1))
