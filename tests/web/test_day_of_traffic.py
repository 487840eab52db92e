"""From a multi-tenant service's traffic to the run that went wrong."""

import csv
import io
import json
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from eventbus import REDACTED, get_current_span
from eventbus.integrations import langchain
from eventbus.integrations.asgi import EventBusMiddleware
from eventbus.listeners import Budget, BudgetExceeded, Price
from eventbus.recording import Recorder, read_runs
from tests.adapters.langchain_samples import agent_graph
from tests.cli.commands import eventbus
from tests.ledger import Ledger, Reply
from tests.web.servers import serving

PRICES = {"gpt-4o": Price(2, 10)}
CALL_COST = Decimal("0.00102")
TENANTS = ["acme", "globex", "=1+1"]
FEEDBACK = """
import sys
from eventbus import REDACTED, FeedbackEvent, record_event, register_event_listeners
from eventbus.recording import Recorder
with Recorder(sys.argv[1], REDACTED, keep=lambda run: False) as recorder, register_event_listeners([recorder]):
    record_event(FeedbackEvent(name="helpful", score=0, comment="wrong city", traceparent=sys.argv[2]))
"""


@tool
def weather(city: str) -> str:
    """Get the weather in a city."""
    if city == "Atlantis":
        raise LookupError("no station there")
    return "sunny"


def service(model_url, recorders):
    model = ChatOpenAI(model="gpt-4o", api_key="none", base_url=f"{model_url}/v1").bind_tools([weather])
    graph = agent_graph(model.invoke, [weather])

    def tags(scope):
        return [f"tenant:{name}" for name in Request(scope).headers.getlist("x-tenant")]

    app = FastAPI()
    app.add_middleware(
        EventBusMiddleware,
        listeners=lambda scope: [*recorders, Budget(llm_calls=3)],
        tags=tags,
    )
    app.add_exception_handler(BudgetExceeded, lambda request, error: JSONResponse({}, 429))

    @app.get("/ask/{city}")
    def ask(city: str):
        graph.invoke({"messages": [("user", city)]})
        return {"traceparent": get_current_span().traceparent}

    @app.get("/health")
    def health():
        return {}

    return app


def script(request):
    city = request.json["messages"][0]["content"]
    return "Done." if request.tool_results and city != "Loop" else Reply(tool_calls=[("weather", {"city": city})])


def run(*arguments):
    code, out, err = eventbus(*arguments, "--price", "gpt-4o=2,10")
    assert (code, err) == (0, "")
    return out


def table(*arguments):
    return list(csv.DictReader(io.StringIO(run("stats", "--csv", *arguments))))


@pytest.fixture
def instrumented():
    with langchain.instrument():
        yield


def test_from_a_day_of_traffic_to_the_run_that_went_wrong(tmp_path, instrumented):
    everything, kept = f"{tmp_path}/all.jsonl*", tmp_path / "kept.jsonl"
    requests = [(tenant, "Lima") for tenant in TENANTS] * 4 + [("acme", "Loop"), ("globex", "Atlantis")]
    with (
        Ledger(script) as ledger,
        Recorder(everything[:-1], max_bytes=30_000, backups=100) as full,
        Recorder(kept, REDACTED, keep=lambda run: run.failed or run.stopped_by, prices=PRICES) as sample,
        serving(service(ledger.url, [full, sample])) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
        ThreadPoolExecutor(4) as pool,
    ):
        replies = list(pool.map(lambda one: client.get(f"/ask/{one[1]}", headers={"x-tenant": one[0]}), requests))
        client.get("/health")
    assert Counter(reply.status_code for reply in replies) == {200: 13, 429: 1}
    assert (full.dropped, sample.dropped, (tmp_path / "all.jsonl.3").exists()) == (0, 0, True)
    good, bad = (replies[index].json()["traceparent"] for index in (1, -1))
    subprocess.run([sys.executable, "-c", FEEDBACK, kept, bad], check=True)

    # Who spent what?
    bill = table(everything, "--since", "24h", "--by", "tenant")
    assert [(row["tenant"], row["runs"], row["stopped_runs"], Decimal(row["cost"]) / CALL_COST) for row in bill] == [
        ("acme", "5", "1", 11),
        ("globex", "5", "0", 10),
        ("'=1+1", "4", "0", 8),
        ("(none)", "1", "0", 0),
    ]
    assert sum(Decimal(row["cost"]) for row in bill) == ledger.calls * CALL_COST
    assert {row["route"]: row["runs"] for row in table(everything, "--by", "route")} == {
        "/ask/{city}": "14",
        "/health": "1",
    }
    runs = read_runs(everything, prices=PRICES)
    assert sum(span.cost for one in runs for span in one.spans) == ledger.calls * CALL_COST

    # Why did acme get a 429?
    stopped = run("show", everything, "--tag", "tenant:acme", "--outcome", "stopped")
    assert stopped.count("trace ") == 1 and "/ask/{city} (429)" in stopped
    assert re.search(r"^stopped by budget:llm_calls · .* · \$0.00306$", stopped, re.MULTILINE)

    # The sample has that run and the one that a user disliked, with their content.
    assert sorted((one.outcome, one.failed) for one in read_runs(kept)) == [("ok", True), ("stopped", False)]
    disliked = run("show", kept, "--feedback", "helpful<1", "-v")
    assert all(text in disliked for text in ("tenant:globex", "✗ tool weather", "Atlantis", "wrong city"))
    assert "Atlantis" not in run("show", everything, "--masking", "unmasked")
    assert json.loads(run("stats", "--json", kept))["llm_calls"]["total"] == 5

    # Where did it part from a good one?
    parted = run("diff", everything, "--trace", good.split("-")[1], "--trace", bad.split("-")[1])
    assert re.search(r"tool weather  ok → failed \(LookupError\)  <- first difference", parted)
    assert "spans       0 added, 0 dropped, 1 changed" in parted

    code, _, err = eventbus("view", everything, "--tag", "tenant:globex", "--failures", "-o", tmp_path / "page.html")
    assert code == 0 and "wrote 1 run " in err
