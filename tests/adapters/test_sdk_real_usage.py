"""Real replies' usage, sent through the real SDKs. `pytest -s` prints how much of it comes out right."""

import json
import os
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import attrs
import pytest

from eventbus.listeners import RunStats
from tests.adapters.sdk_bills import bill, billing, client_of
from tests.adapters.sdk_samples import CHAT, MESSAGES, RESPONSES

APIS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}
# When the file's costs were worked out. Some rates change with the date and the hour.
PRICED_AT = datetime(2026, 12, 24, 18, tzinfo=UTC) - datetime(1970, 1, 1, tzinfo=UTC)
# The file prices Gemini's completion tokens only, and leaves out the thinking that its total shows.
CORRECTED = {"gemini-2.5-pro-preview-05-06": Decimal("0.00030375")}


@pytest.fixture(scope="module")
def rows():
    path = Path(os.environ.get("EVENTBUS_TEST_RECORDINGS") or "") / "usage.jsonl"
    if not path.is_file():
        pytest.skip("EVENTBUS_TEST_RECORDINGS names no folder of recordings")
    return [(row, replay(row)) for row in map(json.loads, path.read_text("utf-8").splitlines())]


def replay(row):
    model, usage, base_url = row["model"], row["usage"], row["base_url"]
    if row["api"] == "embeddings":
        client = client_of(CHAT, {"model": model, "usage": usage, "data": [{"embedding": [0.5]}]}, base_url=base_url)
        with billing(prices=False) as heard:
            client.embeddings.create(model=model, input="hi")
    else:
        heard = bill(APIS[row["api"]], model, usage, base_url=base_url, prices=False, service_tier=row["service_tier"])
    stats = RunStats()
    for event in heard:
        stats(attrs.evolve(event, timestamp=PRICED_AT // timedelta(microseconds=1) * 1000))
    return stats


def test_every_total_of_tokens_is_the_providers(rows):
    wrong = [row for row, stats in rows if stats.usage.total_tokens != row["right_tokens"] or stats.calls_missing_usage]
    print(f"tokens are right in {len(rows) - len(wrong)} of {len(rows)}")
    assert len(rows) > 100 and wrong == []


def test_costs_are_right(rows):
    priced = [(row, stats) for row, stats in rows if row["right_cost"] is not None]
    wrong = [
        (row["model"], row["right_cost"], stats.cost, stats.calls_partly_priced)
        for row, stats in priced
        if stats.cost is None
        or stats.calls_partly_priced != ("-search-" in row["model"])  # the file leaves out their fee
        or abs(stats.cost - CORRECTED.get(row["model"], Decimal(row["right_cost"]))) > Decimal("1e-12")
    ]
    print(f"cost is right in {len(priced) - len(wrong)} of {len(priced)}; not in {wrong}")
    assert len(wrong) <= 0.02 * len(priced), wrong  # a later genai-prices may correct a rate
