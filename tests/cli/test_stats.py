import json
import math
import random
import re
from contextlib import suppress
from decimal import Decimal

import pytest

from eventbus import (
    FeedbackEvent,
    LlmGenerationResponseEvent,
    RunStopped,
    ToolExecutionResultEvent,
    record_event,
    register_event_listeners,
)
from eventbus.listeners import Budget
from tests.cli.commands import eventbus
from tests.recording.runs import ask, failing_run, good_run, recording, traceparent_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def report(*arguments):
    code, out, err = eventbus("stats", "--json", *arguments)
    assert (code, err) == (0, "")
    return json.loads(out)


def cells(out, name):
    return re.split(" {2,}", next(line for line in out.splitlines() if line.startswith(name + " ")))


def tool_took(duration_ns, name="search"):
    record_event(ToolExecutionResultEvent(tool=name, tool_result="", duration_ns=duration_ns))


def test_totals_over_several_files(tmp_path):
    with recording(tmp_path / "a"):
        trace_id = good_run()
    with recording(tmp_path / "b"):
        failing_run()
    totals = report(tmp_path / "a", tmp_path / "b", "--price", "gpt-4o=2,10")
    assert (totals["events"], totals["usage"]["total_tokens"], Decimal(totals["cost"])) == (21, 2200, Decimal("0.006"))
    assert {name: row["llm_calls"]["total"] for name, row in totals["by_agent"].items()} == {
        "helper": 1,
        "booker": 1,
        "payments": 0,
    }
    assert totals["by_tool"]["charge"]["tool_calls"]["timed_out"] == 1
    assert totals["bytes_sent"] is None
    assert report(tmp_path / "a", tmp_path / "b", "--trace", trace_id)["events"] == 7


def test_the_tables_mark_what_is_unknown_or_partial(path):
    with recording(path):
        failing_run()
        ask(usage=None)
        ask("home-made")
    out = eventbus("stats", path, "--price", "gpt-4o=2,10").out
    assert cells(out, "gpt-4o")[-3:] == [">= 1,000", ">= 100", ">= $0.003"]
    assert cells(out, "home-made")[-3:] == ["1,000", "100", "unknown"]
    assert cells(out, "charge")[:3] == ["charge", "1", "1"]


def test_percentiles_are_by_nearest_rank(path):
    with recording(path):
        for milliseconds in range(100, 0, -1):
            tool_took(milliseconds * 10**6)
        tool_took(None, "untimed")
    out = eventbus("stats", path).out
    assert cells(out, "search") == ["search", "100", "0", "50 ms", "95 ms", "99 ms", "100 ms"]
    assert cells(out, "untimed") == ["untimed", "1", "0", "-", "-", "-", "-"]


def test_percentiles_are_within_half_a_percent(path):
    draw = random.Random(0)
    durations = [int(draw.lognormvariate(18, 3)) for _ in range(777)]
    with recording(path):
        for duration in durations:
            tool_took(duration)
    ranks = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    exact = {key: sorted(durations)[math.ceil(rank * 777) - 1] for key, rank in ranks.items()}
    assert report(path)["by_tool"]["search"]["latency_ns"] == pytest.approx(exact, rel=0.005)


def test_a_refused_call_has_no_latency(path):
    with recording(path), register_event_listeners([Budget(llm_calls=1)]), suppress(RunStopped):
        ask()
        ask("refused")
    row = report(path)["by_model"]["refused"]
    assert (row["llm_calls"]["refused"], row["latency_ns"]["max"]) == (1, None)


def test_a_replayed_call_has_no_latency(path):
    with recording(path):
        for milliseconds, replayed in ((900, None), (1, True), (1, True)):
            end = {"completion": "Hi", "duration_ns": milliseconds * 10**6, "replayed": replayed}
            record_event(LlmGenerationResponseEvent(llm="m", **end))
    assert report(path)["by_model"]["m"]["latency_ns"]["p50"] == pytest.approx(900 * 10**6, rel=0.005)


def test_names_past_the_limit_share_a_row(path):
    with recording(path):
        for number in range(2500):
            tool_took(1000 if number < 2400 else 5000, f"tool {number}")
    other = report(path)["by_tool"]["(other)"]
    assert (other["tool_calls"]["total"], other["latency_ns"]["p50"], other["latency_ns"]["max"]) == (1500, 1000, 5000)


def test_feedback_does_not_stretch_the_duration(path):
    with recording(path):
        trace_id = good_run()
        before = report(path)["duration_ns"]
        record_event(FeedbackEvent(name="helpful", score=1, traceparent=traceparent_of(trace_id)))
    assert report(path, "--trace", trace_id)["duration_ns"] == before


@pytest.mark.parametrize("options", [[], ["--json"], ["--csv"], ["--by", "day"]])
def test_totals_say_when_the_files_lack_the_beginning_of_a_run(path, tmp_path, options):
    with recording(path):
        good_run()
        good_run()
    lines = path.read_text().splitlines(keepends=True)
    (older := tmp_path / "older").write_text("".join(lines[:4]))
    path.write_text("".join(lines[4:]))
    code, _, err = eventbus("stats", *options, path)
    assert (code, err) == (0, "eventbus: the totals may be too low: these files lack the beginning of 1 run\n")
    assert eventbus("stats", *options, older, path).err == eventbus("stats", *options, path, older).err == ""
