"""The place that served a call sets its price. Each reply has 100,000 tokens in and 10,000 out, unless stated."""

from dataclasses import replace

import pytest

from eventbus.listeners import Price
from tests.adapters.figures import stacks
from tests.adapters.figures.stacks import at_least, exactly, figure, through

pytestmark = stacks.MARKS
SONNET = "claude-sonnet-4-5-20250929"


@through(*stacks.CLOUD_MESSAGES)
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (f"global.anthropic.{SONNET}-v1:0", exactly("0.45")),
        (f"us.anthropic.{SONNET}-v1:0", exactly("0.495")),
        ("arn:aws:bedrock:us-east-1:000000000000:application-inference-profile/a1", at_least("0.495")),
    ],
    ids=["global", "regional", "profile"],
)
def test_bedrocks_route_sets_the_price_though_the_reply_names_the_bare_model(providers, call, model, expected):
    providers.reply = replace(providers.reply, model=SONNET)
    assert figure(providers.bill(call, model, "bedrock")) == expected


@through(*stacks.VERTEX)
@pytest.mark.parametrize(("region", "cost"), [(None, "0.2625"), ("global", "0.90"), ("us-central1", "0.90")])
def test_only_the_gemini_api_reroutes_an_old_model(providers, call, region, cost):
    providers.reply = replace(providers.reply, input_tokens=300_000)
    assert figure(providers.bill(call, "gemini-2.5-pro", region)) == exactly(cost)


@through(*stacks.CLOUD_MESSAGES)
@pytest.mark.parametrize(
    ("model", "region", "expected"),
    [
        ("claude-sonnet-4-5", "us-east5", at_least("0.45")),
        ("claude-sonnet-4-5", "eu", at_least("0.45")),
        ("claude-sonnet-4-5", "global", exactly("0.45")),
        ("claude-sonnet-4@20250514", "us-east5", exactly("0.45")),
    ],
)
def test_a_premium_for_claude_in_a_region_of_vertex_is_a_gap(providers, call, model, region, expected):
    providers.reply = replace(providers.reply, model=model.replace("@", "-"))
    assert figure(providers.bill(call, model, region)) == expected


@through(*stacks.VERTEX)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("region", "expected"), [("us", at_least("0.45")), ("global", exactly("0.45"))])
def test_a_premium_for_gemini_in_a_region_of_vertex_is_a_gap(providers, call, region, expected, stream):
    assert figure(providers.bill(call, "gemini-4-neon", region, stream)) == expected


@through(*stacks.CHAT)
@pytest.mark.parametrize(("host", "expected"), [("eu.api", at_least("0.80")), ("api", exactly("0.80"))])
def test_openais_data_residency_is_a_gap(providers, call, host, expected):
    assert figure(providers.bill(call, "gpt-5.5", f"https://{host}.openai.com/v1")) == expected


def test_your_own_table_holds_in_any_region(providers):
    prices = {"gpt-5.5": Price("5.5", 33)}
    stats = providers.bill(stacks.openai_chat, "gpt-5.5", "https://eu.api.openai.com/v1", prices=prices)
    assert figure(stats) == exactly("0.88")


@through(*stacks.VERTEX)
@pytest.mark.parametrize(
    ("traffic", "expected"),
    [
        ("ON_DEMAND", exactly("0.45")),
        ("ON_DEMAND_PRIORITY", exactly("0.81")),
        ("PROVISIONED_THROUGHPUT", at_least("0.45")),
    ],
)
def test_vertexs_traffic_type_sets_the_price(providers, call, traffic, expected):
    providers.edit = lambda body: body["usageMetadata"].update(trafficType=traffic)
    assert figure(providers.bill(call, "gemini-4-neon", "global")) == expected


@through(*stacks.CHAT, *stacks.CLOUD_MESSAGES, stacks.litellm_messages, *stacks.GEMINI)
def test_a_gateways_header_gives_the_cost(providers, call):
    providers.headers = {"x-litellm-response-cost": "0.75"}
    assert figure(providers.bill(call, "an-alias")) == exactly("0.75")
