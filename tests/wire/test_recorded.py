"""Real providers' requests and replies, on a mock transport. A row's URL only names its provider."""

import base64
import json
import os
import random
from itertools import pairwise
from pathlib import Path

import pytest

import eventbus as bus
from eventbus.listeners import RunStats
from tests.adapters.run import Run

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.usefixtures("wire")
# By a word of the host. A gateway on the user's own host names no provider.
PROVIDERS = {
    "bedrock": "aws.bedrock",
    "generativelanguage": "gcp.gemini",
    "azure": "azure.ai.openai",
    "mistral": "mistral_ai",
    "api.z.ai": "zai",
    **{
        name: name for name in "cohere cerebras deepseek groq crusoe together voyageai ollama openrouter heroku".split()
    },
}


@pytest.fixture(scope="module")
def rows():
    folder = os.environ.get("EVENTBUS_TEST_RECORDINGS") or pytest.skip("EVENTBUS_TEST_RECORDINGS names no folder")
    rows = [json.loads(line) for line in Path(folder, "wire.jsonl").read_text("utf-8").splitlines()]
    for row in rows:
        row["bytes"] = row["reply"].encode() if "reply" in row else base64.b64decode(row["reply_base64"])
    assert len(rows) >= 95
    return rows


def replayed(row, pieces, *listeners):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, headers=row["headers"], content=iter(pieces)))
    with httpx.Client(transport=transport) as client, Run().listening(*listeners) as run:
        assert client.post(row["url"], json=row["request"]).content == b"".join(pieces)
    run.assert_each_span_ended_once()
    return run


def cut(content, places):
    places = [0, *sorted(places), len(content)]
    return [content[start:end] for start, end in pairwise(places)]


def summary(run):
    said = [(str(event.completion), event.outcome) for event in run.of(bus.LlmGenerationResponseEvent)]
    return run.totals, run.stats.calls_missing_usage, said


def test_each_has_its_providers_count_or_is_a_gap(rows):
    for row in rows:
        run = replayed(row, [row["bytes"]])
        # Ollama leaves out the input's count when its cache had the whole prompt.
        is_gap = row["right_tokens"] is None or (row["format"] == "ollama" and b"prompt_eval_count" not in row["bytes"])
        assert run.of(bus.StartSpanEvent), row["url"]
        assert (sum(run.totals[1:]), run.stats.calls_missing_usage) == (row["right_tokens"] or 0, is_gap), row["url"]


def test_each_is_read_the_same_wherever_it_is_cut(rows):
    chance = random.Random(1)
    for row in rows:
        content = row["bytes"]
        whole = summary(replayed(row, [content]))
        for places in (range(len(content)), [chance.randrange(len(content)) for _ in range(20)]):
            assert summary(replayed(row, cut(content, places))) == whole, row["url"]


def test_each_is_priced_as_its_own_providers(rows):
    prices = pytest.importorskip("genai_prices")
    listed = {"aws.bedrock": "aws", "groq": "groq", "mistral_ai": "mistral", "cohere": "cohere", "cerebras": "cerebras"}
    compared = set()
    for row in rows:
        run = replayed(row, [row["bytes"]], stats := RunStats())
        end = run.of(bus.EndSpanEvent)[-1]
        model = end.llm if isinstance(end, bus.LlmGenerationResponseEvent) else end.model
        named = next((name for word, name in PROVIDERS.items() if word in httpx.URL(row["url"]).host), None)
        assert model.provider == (named or {"ollama": "ollama"}.get(row["format"])), row["url"]
        usage = stats.usage
        if named in listed and stats.cost and not (usage.cached_tokens or usage.cache_write_tokens or usage.details):
            counts = prices.Usage(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
            name = getattr(end, "completion", end).model_id or model.model_id
            assert stats.cost == prices.calc_price(counts, name, provider_id=listed[named]).total_price, row["url"]
            compared.add(named)
    assert compared >= {"aws.bedrock", "groq", "mistral_ai", "cohere"}


def test_a_reply_that_stops_at_any_byte_gives_the_right_count_or_a_gap(rows):
    chance = random.Random(2)
    for row in rows:
        size = len(row["bytes"])
        for end in [
            *(chance.randrange(size) for _ in range(6)),
            *(size - chance.randrange(min(size, 600)) for _ in range(6)),
        ]:
            stats = replayed(row, [row["bytes"][:end]]).stats
            assert stats.calls_missing_usage or stats.usage.total_tokens == row["right_tokens"], (row["url"], end)
