"""One impossible number spoils neither a recording nor a total, in any reader or command."""

import json
import re
from decimal import Decimal

import pytest

from eventbus import (
    MASK,
    MASKED,
    UNMASKED,
    ChargeEvent,
    FeedbackEvent,
    LlmCompletion,
    RetryEvent,
    TokenUsage,
    from_tracing_info,
    llm_span,
    model_span,
    record_event,
    register_event_listeners,
    span,
)
from eventbus.listeners import Price, RunStats
from eventbus.recording import read_events, read_runs, replay
from tests.cli.commands import eventbus
from tests.recording.runs import ask, recording

PRICE, PRICES = ("--price", "gpt-4o=2,10"), {"gpt-4o": Price(2, 10)}
IMPOSSIBLE = [-100, -100_000, 10**30, 10**400, float("nan"), float("inf"), "many", True, [1]]
OUTPUT = "completion.token_usage.output_tokens"


def short(value):
    return str(value)[:12]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def change(path, key, value, where=None):
    """On the first line that has the key, or the key `where`. Returns that line's number."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    index = next(index for index, record in enumerate(records) if (where or key) in record)
    records[index][key] = value
    path.write_text("\n".join(map(json.dumps, records)))
    return index + 1


def two_calls(path, masking=MASKED):
    with recording(path, masking), span("job"):
        ask()
        ask()


def totals(path):
    code, out, err = eventbus("stats", path, "--json", *PRICE)
    assert code == 0
    return json.loads(out), err


@pytest.mark.parametrize("masking", [MASKED, UNMASKED], ids=["masked", "unmasked"])
@pytest.mark.parametrize("count", [*IMPOSSIBLE, 1.5], ids=short)
def test_a_call_with_an_impossible_count_has_unknown_usage(path, count, masking):
    two_calls(path, masking)
    line = change(path, OUTPUT, count)
    report, err = totals(path)
    assert err == f"eventbus: warning: {path}, line {line}: {OUTPUT} is impossible, so the usage is read as unknown\n"
    assert (report["usage"]["total_tokens"], report["cost"], report["llm_calls"]["succeeded"]) == (1100, "0.003", 2)
    assert report["calls_missing_usage"] == report["calls_missing_price"] == 1
    assert "1,000 in, 100 out (1 call without usage) · at least $0.003" in eventbus("show", path, *PRICE).out
    [run] = read_runs(path, prices=PRICES)
    assert (run.input_tokens, run.output_tokens, run.cost, run.cost_is_partial) == (1000, 100, Decimal("0.003"), True)
    with register_event_listeners([stats := RunStats(prices=PRICES)], raise_errors=True):
        replay(path)
    assert (stats.usage.total_tokens, stats.calls_missing_usage) == (1100, 1)


def test_a_count_that_a_data_frame_made_a_float_is_read(path):
    two_calls(path)
    change(path, OUTPUT, 100.0)
    report, err = totals(path)
    assert (report["cost"], err) == ("0.006", "")


def test_a_dict_from_elsewhere_is_read_likewise_and_left_as_it_was(path):
    two_calls(path, UNMASKED)
    record = next(record for record in map(json.loads, path.read_text().splitlines()) if OUTPUT in record)
    record[OUTPUT] = record["completion"]["token_usage"]["output_tokens"] = -5
    record["completion"]["reported_cost"] = "-1"
    before = json.dumps(record)
    completion = from_tracing_info(record).completion
    assert (completion.token_usage, completion.reported_cost, str(completion)) == (TokenUsage(), None, "no idea")
    assert json.dumps(record) == before


@pytest.mark.parametrize("cost", [*IMPOSSIBLE, "-1", "NaN", "1e999999", MASK], ids=short)
def test_a_charge_with_no_readable_cost_is_a_gap(path, cost):
    with recording(path), span("job"):
        record_event(ChargeEvent(name="fee", cost=1))
        ask()
    change(path, "cost", cost)
    report, err = totals(path)
    assert (report["cost"], report["calls_missing_price"]) == ("0.003", 1)
    assert ("line 2: cost is impossible" in err) == (cost != MASK)
    assert "at least $0.003" in eventbus("show", path, *PRICE).out


@pytest.mark.parametrize("duration", IMPOSSIBLE, ids=short)
def test_an_impossible_duration_is_in_no_sum_or_percentile(path, duration):
    two_calls(path)
    change(path, "duration_ns", duration)
    other = [event.duration_ns for event in read_events(path) if hasattr(event, "completion")][1]
    report, err = totals(path)
    assert (report["cost"], report["llm_calls"]["duration_ns"]) == ("0.006", other)
    assert report["by_model"]["gpt-4o"]["latency_ns"]["p50"] == pytest.approx(other, rel=0.01)
    assert "duration_ns is impossible" in err


@pytest.mark.parametrize("where", ["event_id", OUTPUT], ids=["first line", "later line"])
@pytest.mark.parametrize("time", [-1, 10**30, 10**400, float("nan"), float("inf")], ids=short)
def test_an_event_with_an_impossible_time_keeps_its_spend_and_its_place(path, time, where):
    two_calls(path)
    times = [event.timestamp for event in read_events(path)]
    line = change(path, "timestamp", time, where)
    times[line - 1] = times[line - 2 if line > 1 else 1]
    assert [event.timestamp for event in read_events(path)] == times
    report, err = totals(path)
    assert report["cost"] == "0.006" and f"line {line}: timestamp is impossible" in err


def test_a_file_with_no_possible_time_is_read_whole_with_few_warnings(path):
    line = {"event_type": "ChargeEvent", "timestamp": -1, "cost": "1"}
    path.write_text("\n".join(json.dumps(line | {"event_id": str(number)}) for number in range(1500)))
    report, err = totals(path)
    assert report["cost"] == "1500" and len(err.splitlines()) == 21 and "1480 more lines" in err


def test_an_end_before_its_start_gives_no_negative_time(path):
    with recording(path), span("job"):
        pass
    change(path, "timestamp", 5, "duration_ns")
    change(path, "duration_ns", None)
    change(path, "timestamp", 10**9)
    [run] = read_runs(path)
    assert run.duration_ns >= 0 and totals(path)[0]["duration_ns"] >= 0


def with_numbers(value, number):
    if isinstance(value, dict):
        return {key: item if key == "format_version" else with_numbers(item, number) for key, item in value.items()}
    return number if type(value) in (int, float) or value == "0.25" else value


@pytest.mark.parametrize("number", [-100_000, 2**62, 10**400, float("nan"), 1e308], ids=short)
def test_every_number_of_every_line_in_turn(path, tmp_path, number):
    usage = TokenUsage(10, 5, 1, 1, 1, details={"web_searches": 2})
    with recording(path, UNMASKED), span("job"):
        with llm_span("gpt-4o", "hi") as call:
            call.set_result(LlmCompletion("hello", usage, reported_cost="0.25"))
        with model_span("embeddings", "gpt-4o") as call:
            call.set_result(token_usage=usage)
        record_event(RetryEvent(attempt=1, wait_seconds=0.5))
        record_event(ChargeEvent(name="fee", cost="0.25"))
        record_event(FeedbackEvent(name="good", score=1))
    records, bad = [json.loads(line) for line in path.read_text().splitlines()], tmp_path / "bad.jsonl"
    for index, record in enumerate(records):
        spoiled = with_numbers(record, number)
        bad.write_text("\n".join(map(json.dumps, [*records[:index], spoiled, *records[index + 1 :]])))
        for command in (["show"], ["stats"], ["stats", "--by", "day"], ["view", "-o", "-"], ["diff", path]):
            code, out, err = eventbus(*command, bad, *PRICE)
            assert code == 0 and "skipped" not in err, err
            assert command[0] == "view" or not re.search(r"\bnan\b|\binf\b|[ $]-\d[\d.e+]* [µm]?s(?!,)\b|\$-", out), out
        [run] = read_runs(bad, prices=PRICES)
        assert len(run.events) == len(records) and run.duration_ns >= 0 and 0 <= run.cost < 1
        assert all(part.to_dict()["timestamp"] for part in (run, *run.spans))
