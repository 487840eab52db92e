import csv
import io
import json
from decimal import Decimal

import pytest

from eventbus import (
    MASKED,
    ChargeEvent,
    LlmCompletion,
    LlmModel,
    ProgressEvent,
    TokenUsage,
    llm_span,
    record_event,
    span,
    tool_span,
)
from tests.cli.commands import eventbus, peak_memory
from tests.recording.runs import ask, failing_run, good_run, recording, stopped_run
from tests.viewer.timing import retime

PRICE = ["--price", "gpt-4o=2,10"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def traffic(path):
    with recording(path):
        with span("request", tags=["tenant:acme"]):
            good_run()
        stopped_run("tenant:acme")
        with span("request"):  # the tenant is learned inside it
            ask()
            with tool_span("search", tags=["tenant:globex"]):
                record_event(ChargeEvent(name="fee", cost="0.5"))
        failing_run()
        record_event(ChargeEvent(name="rent", cost=1, timestamp=0))
    return path


def table(*arguments):
    code, out, err = eventbus("stats", "--csv", *arguments, *PRICE)
    assert (code, err) == (0, "")
    return list(csv.DictReader(io.StringIO(out)))


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_by_a_tags_prefix(traffic):
    assert columns(table(traffic, "--by", "tenant"), "tenant", "runs", "failed_runs", "stopped_runs", "cost") == [
        ("globex", "1", "0", "0", "0.503"),
        ("acme", "2", "0", "1", "0.006"),
        ("(none)", "1", "1", "0", "1.003"),
    ]
    assert eventbus("stats", traffic, "--by", "Tenant", *PRICE).out.splitlines()[-4:-1] == [
        "Tenant  runs  failed  stopped  paid calls  tool calls  tokens in  tokens out    cost",
        "globex     1       0        0           1           1      1,000         100  $0.503",
        "acme       2       0        1           2           1      2,000         200  $0.006",
    ]


@pytest.mark.parametrize(
    "key",
    ["tenant", "tenant:", "day", "hour", "model", "Agent", "tool", "route", "month,provider", "provider,day,tool"],
)
def test_the_rows_add_up(traffic, key):
    report = json.loads(eventbus("stats", "--json", traffic, "--by", key, *PRICE).out)
    rows = report["rows"]
    assert sum(Decimal(row["cost"]) for row in rows) == Decimal(report["cost"]) == Decimal("1.512")
    assert sum(row["input_tokens"] for row in rows) == report["usage"]["input_tokens"]
    for calls in ("llm_calls", "tool_calls"):
        assert sum(row[calls] for row in rows) == report[calls]["total"]


def test_by_day_is_in_order_and_the_default_csv_is_by_model(traffic):
    assert columns(table(traffic, "--by", "day"), "day", "cost")[0] == ("1970-01-01", "1")
    assert columns(table(traffic), "model", "runs", "cost") == [("gpt-4o", "4", "0.012"), ("(none)", "0", "1.5")]


def test_for_the_invoice_by_month_and_provider(path):
    with recording(path):
        for name, provider, usage in (
            ("a", "openai", (1000, 100, 600, 50)),
            ("b", "azure", (2000, 0)),
            ("c", "openai", (5, 0)),
        ):
            with span(name), tool_span("t"), llm_span(LlmModel("gpt-4o", provider), "hi") as call:
                call.set_result(LlmCompletion("ho", TokenUsage(*usage)))
    retime(path, {"a": (0, 1), "b": (10, 1), "c": (31 * 86400, 1)})
    names = "provider", "runs", "input_tokens", "cached_tokens", "cache_write_tokens"
    assert columns(table(path), *names)[0] == ("azure,openai", "3", "3005", "600", "50")
    rows = table(path, "--by", "month,provider,tool")
    assert columns([row for row in rows if row["llm_calls"] != "0"], "month", "tool", *names) == [
        ("1970-01", "t", "azure", "1", "2000", "0", "0"),
        ("1970-01", "t", "openai", "1", "1000", "600", "50"),
        ("1970-02", "t", "openai", "1", "5", "0", "0"),
    ]


def test_by_hour_is_in_order_and_a_run_counts_where_it_began(path):
    with recording(path):
        for name, calls in (("late", 3), ("crossing", 1), ("next", 2)):
            with span(name):
                for _ in range(calls):
                    ask()
    retime(path, {"late": (25 * 3600, 1), "crossing": (9 * 3600 - 1, 60), "next": (9 * 3600, 1)})
    assert columns(table(path, "--by", "hour"), "hour", "cost") == [
        ("1970-01-01 08:00", "0.003"),
        ("1970-01-01 09:00", "0.006"),
        ("1970-01-02 01:00", "0.009"),
    ]


def test_a_job_for_several_tenants_is_split_among_them(path):
    with recording(path), span("nightly"):
        ask()
        for tenant in ("a", "b", "b"):
            with span("part", tags=[f"tenant:{tenant}"]):
                ask()
    assert columns(table(path, "--by", "tenant"), "tenant", "cost") == [
        ("b", "0.006"),
        ("a", "0.003"),
        ("(none)", "0.003"),
    ]


def test_a_row_says_what_it_lacks(path):
    with recording(path):
        with span("run", tags=["tenant:a"]):
            ask(), ask("home-made")
        with span("run", tags=["tenant:b"]):
            ask(usage=None)
    rows = columns(table(path, "--by", "tenant"), "input_tokens", "cost", "calls_missing_price")
    assert rows == [("2000", "0.003", "1"), ("", "", "1")]
    known, unknown = eventbus("stats", path, "--by", "tenant", *PRICE).out.splitlines()[-2:]
    assert known.endswith(">= $0.003") and unknown.endswith("unknown")


def test_by_metadata_only_where_it_was_revealed(path):
    with recording(path, MASKED.derive(reveal=["metadata.plan"])):
        with span("run", metadata={"plan": 3, "email": "a@example.com"}):
            ask()
        good_run()
    assert columns(table(path, "--by", "plan"), "plan", "runs") == [("3", "1"), ("(none)", "1")]
    for key, code, message in [
        ("email", 1, "'email' is masked"),
        ("pln", 1, "'pln'; did you mean 'plan'"),
        ("model,tool", 2, "only one of"),
    ]:
        result = eventbus("stats", path, "--by", key)
        assert result.code == code and message in result.err


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), (" @x", "' @x"), ("-2", "'-2"), ("\t+1", "\\t+1"), ("a;=1", "a;'=1"), ('a,"b"', 'a,"b"')],
)
def test_a_name_stays_text_in_a_spreadsheet(path, name, cell):
    with recording(path), span("run", tags=[f"tenant:{name}"]):
        pass
    assert table(path, "--by", "tenant")[0]["tenant"] == cell


def test_memory_does_not_grow_with_the_events(path):
    peaks = []
    for count in (1000, 3000):
        path.unlink(missing_ok=True)
        with recording(path), span("run", tags=["tenant:a"]):
            for _ in range(count):
                record_event(ProgressEvent(title="x"))
        assert len(table(path, "--by", "tenant")) == 1
        peaks.append(peak_memory("stats", path, "--by", "tenant", "--outcome", "ok"))
    assert peaks[1] < peaks[0] + 50_000
