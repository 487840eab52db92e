import decimal
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import DataSnapshot, get_snapshot, set_custom_snapshot
from genai_prices.types import ClauseEquals, ModelInfo, ModelPrice, Provider
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus import LlmCompletion, LlmGenerationResponseEvent, LlmModel, TokenUsage
from eventbus.listeners import Price, RunStats

WHEN = datetime(2026, 6, 1, 12, tzinfo=UTC)
MILLIONS = TokenUsage(1_000_000, 1_000_000)


def cost_of(model, usage=MILLIONS, *, provider=None, answered_by=None, when=WHEN, prices=None):
    stats = RunStats(prices=prices)
    completion = LlmCompletion("", usage, model_id=answered_by)
    timestamp = int(when.timestamp()) * 10**9
    stats(LlmGenerationResponseEvent(llm=LlmModel(model, provider), completion=completion, timestamp=timestamp))
    assert stats.calls_missing_price == (stats.cost is None)
    return stats.cost


@pytest.mark.parametrize("size", [10_000, 200_000, 900_000])
def test_every_listed_model_costs_what_the_library_says(size):
    usage = TokenUsage(size, 700, cached_tokens=3000, cache_write_tokens=2000, reasoning_tokens=300)
    theirs = genai_prices.Usage(
        input_tokens=size,
        output_tokens=700,
        cache_read_tokens=3000,
        cache_write_tokens=2000,
        output_reasoning_tokens=300,
    )
    priced = 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            cost = cost_of(model.id, usage, provider=provider.id)
            if cost is not None:
                listed = genai_prices.calc_price(
                    theirs, model.id, provider_id=provider.id, genai_request_timestamp=WHEN
                )
                assert abs(cost - listed.total_price) < Decimal("1e-20"), (provider.id, model.id)
                priced += 1
    assert priced > 1000


def stats_of(model, usage, *, provider=None, tier=None, when=WHEN, prices=None):
    stats, completion = RunStats(prices=prices), LlmCompletion("", usage, service_tier=tier)
    timestamp = int(when.timestamp()) * 10**9
    stats(LlmGenerationResponseEvent(llm=LlmModel(model, provider), completion=completion, timestamp=timestamp))
    return stats


LISTED = [(provider.id, model) for provider in get_snapshot().providers for model in provider.models]
CONDITIONAL = [each for each in LISTED if each[1].price_variants or isinstance(each[1].prices, list)]
COUNTS = st.integers(0, 400_000) | st.sampled_from([0, 128_000, 200_000, 200_001, 272_000, 272_001])


@settings(max_examples=600)
@given(
    st.sampled_from(LISTED) | st.sampled_from(CONDITIONAL),
    st.tuples(*[COUNTS] * 5).filter(any),
    st.sampled_from([None, "default", "flex", "priority", "fast", "batch", "unheard of"]),
    st.datetimes(datetime(2025, 1, 1), datetime(2027, 6, 1), timezones=st.just(UTC)),
)
def test_our_own_sum_agrees_with_the_library_at_any_size_tier_and_time(listed, counts, tier, when):
    provider, model = listed
    fresh, cached, written, answer, reasoning = counts
    usage = TokenUsage(fresh + cached + written, answer + reasoning, cached, written, reasoning)
    cost = stats_of(model.id, usage, provider=provider, tier=tier, when=when).cost
    theirs = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=cached,
        cache_write_tokens=written,
        output_reasoning_tokens=reasoning,
    )
    context = tier and dict.fromkeys(("service_tier", "speed", "processing"), tier)
    try:
        expected = genai_prices.calc_price(
            theirs, model.id, provider_id=provider, genai_request_timestamp=when, price_context=context
        ).total_price
    except LookupError:  # an id that is not among the model's own names
        assert cost is None
    else:
        assert expected == 0 if cost is None else abs(cost - expected) < Decimal("1e-20")


SEARCHED = TokenUsage(1_000_000, 0, details={"web_searches": 2})
SPOKEN = TokenUsage(0, 0, details={"input_characters": 1000})
TEN_MINUTES = TokenUsage(0, 0, details={"input_audio_seconds": 600})
INPUT = TokenUsage(1_000_000, 0)
BEDROCK = {"provider": "aws.bedrock"}


@pytest.mark.parametrize(
    ("model", "usage", "options", "cost", "is_partial"),
    [
        ("unlisted", TokenUsage(0, 0), {}, "0", False),
        ("unlisted", SPOKEN, {}, None, False),
        ("gpt-5", SPOKEN, {}, None, False),
        ("gpt-5", SEARCHED, {}, "1.27", False),
        ("gpt-5", SEARCHED + TokenUsage(details={"teleports": 1}), {}, "1.27", True),
        ("gpt-5", TokenUsage(1_000_000, 0, details={"input_image_tokens": 5}), {}, "1.25", False),
        ("gpt-5", TokenUsage(1_000_000, 0), {"provider": "azure.ai.openai", "tier": "flex"}, "1.25", True),
        ("text-embedding-3-large", MILLIONS, {}, "0.13", True),
        ("gpt-image-1", TokenUsage(1_000_000, 0, 400_000, details={"input_image_tokens": 5}), {}, "3.5", True),
        ("whisper-1", TokenUsage(0, 0, details={"input_audio_seconds": 60}), {"provider": "openai"}, "0.006", False),
        ("mine", SEARCHED, {"prices": {"mine": Price(1, 1)}}, "1", True),
        ("mine", SPOKEN, {"prices": {"mine": Price(1, 1)}}, None, False),
        ("mine", SPOKEN, {"prices": {"mine": Price(0, 0)}}, "0", False),
        ("mine", INPUT, {"prices": {"mine": Price(1, 1, per_call="0.5")}}, "1.5", False),
        ("mine", SPOKEN, {"prices": {"mine": Price(per_call="0.04")}}, "0.04", False),
        ("mine", None, {"prices": {"mine": Price(per_call="0.04")}}, "0.04", False),
        ("mine", None, {"prices": {"mine": Price(1, 1, per_call="0.04")}}, None, False),
        ("whisper-large-v3", TEN_MINUTES, {"provider": "groq"}, "0.0185", False),
        ("voxtral-small-latest", INPUT + TEN_MINUTES, {"provider": "mistral_ai"}, "0.14", False),
        ("mistral-large-latest", INPUT + TEN_MINUTES, {"provider": "mistral_ai"}, "2", True),
        ("mistral-large-latest", INPUT, {"provider": "mistral_ai", "tier": "priority"}, "2", True),
        ("us.amazon.nova-pro-v1:0", INPUT + TokenUsage(details={"guardrail_units": 3}), BEDROCK, "0.8", True),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_cost_is_whole_partial_or_unknown(model, usage, options, cost, is_partial):
    stats = stats_of(model, usage, **options)
    assert (stats.cost, stats.calls_partly_priced) == (cost and Decimal(cost), is_partial)


@pytest.mark.parametrize(
    ("model", "provider", "is_partial"),
    [
        ("gemini-2.5-pro-ultra", None, True),
        ("claude-sonnet-4-5-ultra-20260101", "anthropic", True),
        ("deepseek-r1-distill-llama-70b", "deepseek", True),
        ("gemini-2.5-pro-preview-05-06", "gcp.gemini", False),
        ("claude-sonnet-4-5-20250929", None, False),
        ("claude-3-5-haiku-latest", "anthropic", False),
        ("claude-opus-4-1@20250805", "gcp.vertex_ai", False),
        ("ft:gpt-4o-2024-08-06:acme::abc", "openai", False),
        ("eu.amazon.nova-pro-v1:0", "aws.bedrock", True),
        ("apac.amazon.nova-pro-v1:0", "aws.bedrock", True),
        ("eu.anthropic.claude-3-5-sonnet-20240620-v1:0", "aws.bedrock", True),
        ("us-gov.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws.bedrock", True),
        ("eu.anthropic.claude-sonnet-4-5-20250929-v1:0", "aws.bedrock", False),  # the list names this region
        ("us.amazon.nova-pro-v1:0", "aws.bedrock", False),
        ("amazon.nova-pro-v1:0", "aws.bedrock", False),
    ],
)
def test_a_name_or_a_region_that_is_only_like_a_listed_one_is_partly_priced(model, provider, is_partial):
    stats = stats_of(model, INPUT, provider=provider)
    assert (stats.cost > 0, stats.calls_partly_priced, stats.is_whole) == (True, is_partial, not is_partial)


@pytest.mark.parametrize(
    ("model", "provider", "cost"),
    [
        ("gpt-4o", None, "2.5"),
        ("openai/gpt-4o", None, "2.5"),
        ("openai/gpt-4o", "openrouter", "2.5"),
        ("deepseek/deepseek-r1:free", "openrouter", "0"),
        ("home-made", None, "0"),
    ],
)
def test_a_reported_cost_of_zero_stands_only_for_a_model_with_no_list_price(model, provider, cost):
    stats = RunStats()
    stats(
        LlmGenerationResponseEvent(llm=LlmModel(model, provider), completion=LlmCompletion("", INPUT, reported_cost=0))
    )
    assert (stats.cost, stats.is_whole) == (Decimal(cost), True)


def test_prices_that_the_application_updates_take_effect():
    model = ModelInfo(
        "gpt-4o", ClauseEquals("gpt-4o"), prices=ModelPrice(input_mtok=Decimal(1), output_mtok=Decimal(2))
    )
    before = cost_of("gpt-4o", provider="openai")
    set_custom_snapshot(DataSnapshot([Provider("openai", "OpenAI", "", models=[model])], from_auto_update=False))
    try:
        assert cost_of("gpt-4o", provider="openai") == 3
    finally:
        set_custom_snapshot(None)
    assert cost_of("gpt-4o", provider="openai") == before != 3


def test_a_call_is_priced_at_its_own_date():
    before, after = (cost_of("o3", when=datetime(2025, month, 1, tzinfo=UTC)) for month in (5, 7))
    assert (before, after) == (50, 10)


@pytest.mark.parametrize(
    ("model", "provider"),
    [("my-own-model", None), ("llama.gguf", "openai"), ("gpt-4o", "my-own-cloud"), ("", None), ("whisper-1", "openai")],
)
def test_an_unknown_model_is_never_priced_at_zero(model, provider):
    assert cost_of(model, provider=provider) is None


@pytest.mark.parametrize(
    ("ours", "theirs", "model"), [("x_ai", "x-ai", "grok-3"), ("azure.ai.openai", "azure", "phi-4")]
)
def test_opentelemetry_provider_names_are_understood(ours, theirs, model):
    assert cost_of(model, provider=ours) == cost_of(model, provider=theirs) > 0


def test_the_model_that_answered_comes_first_but_the_users_table_before_that():
    assert cost_of("gpt-4o", answered_by="gpt-4o-mini") == Decimal("0.75")
    assert cost_of("gpt-4o-mini", answered_by="unlisted") == Decimal("0.75")
    assert cost_of("gpt-4o", answered_by="gpt-4o-2024-08-06", prices={"gpt-4o": Price(1, 2)}) == 3


def test_a_table_prices_cache_reads_and_writes():
    usage = TokenUsage(6_000_000, 1_000_000, cached_tokens=2_000_000, cache_write_tokens=3_000_000)
    assert cost_of("m", usage, prices={"m": Price(1, 10, cached=0.1, cache_write="1.25")}) == Decimal("14.95")
    assert cost_of("m", usage, prices={"m": Price(1, 10)}) == 16
    assert cost_of("m", usage, prices={"m": Price(0, 0)}) == 0


@pytest.mark.parametrize("usage", [TokenUsage(10, 1, cached_tokens=11), TokenUsage(None, 1)])
def test_usage_that_makes_no_sense_is_not_priced(usage):
    assert cost_of("gpt-4o", usage) is None


def test_the_applications_decimal_context_does_not_round_costs():
    with decimal.localcontext(prec=2):
        assert cost_of("m", TokenUsage(123_457, 0), prices={"m": Price("1.23", 0)}) == Decimal("0.15185211")


def test_bad_prices_are_refused():
    for rate in (-1, "cheap", float("nan"), None):
        with pytest.raises(ValueError, match="output must be a number of US dollars"):
            Price(1, rate)
    with pytest.raises(ValueError, match="input must be a number"):
        Price()
    with pytest.raises(TypeError, match="maps a model id to a Price"):
        RunStats(prices={"m": (1, 2)})


def test_pricing_can_be_turned_off():
    assert cost_of("gpt-4o", prices=False) is None


def test_libraries_load_lazily():
    program = """
import sys
from eventbus.listeners import Budget, RunStats
RunStats(), Budget(cost=1)
assert not {"genai_prices", "structlog", "asyncio"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
