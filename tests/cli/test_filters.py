import json
import random
import re
import subprocess
import time
from contextlib import suppress
from datetime import datetime

import pytest

from eventbus import (
    EndSpanEvent,
    FeedbackEvent,
    ProgressEvent,
    RunInterrupted,
    Span,
    record_event,
    span,
    tool_span,
)
from eventbus.recording import read_runs
from tests.cli.commands import eventbus, start
from tests.recording.runs import ask, failing_run, good_run, recording, stopped_run, traceparent_of


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    path, names = tmp_path_factory.mktemp("filters") / "run.jsonl", {}
    with recording(path):
        with span("request", tags=["tenant:acme", "plan:pro"]):
            names[good := good_run()] = "good"
        with suppress(TimeoutError), span("request"), span("inner", tags=["tenant:globex"]):
            names[failing_run()] = "failed"
            raise TimeoutError
        names[stopped := stopped_run("tenant:acme")] = "stopped"
        with suppress(RunInterrupted), span("request", tags=["team:X", "team:x"]) as paused:
            ask("Claude")
            raise RunInterrupted
        names[paused.span.trace_id] = "paused"
        names[span("request").start().span.trace_id] = "hanging"
        record_event(FeedbackEvent(name="helpful", score=1, traceparent=traceparent_of(good)))
        record_event(FeedbackEvent(name="helpful", score=0, traceparent=traceparent_of(stopped)))
    return path, names


def picked(path, *arguments):
    code, out, err = eventbus("show", path, *arguments)
    assert code == 0, err
    return re.findall(r"^trace (\w+)", out, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--tag tenant:acme", "good stopped"),
        ("--tag Tenant=ACME", "good stopped"),
        ("--tag tenant:globex", "failed"),
        ("--tag tenant:acme --tag tenant:globex", "good failed stopped"),
        ("--tag tenant:acme --tag plan:pro", "good"),
        ("--tag team:X", "paused"),
        ("--tool Charge", "failed"),
        ("--model claude", "paused"),
        ("--outcome OK", "good"),
        ("--outcome Failed", "failed"),
        ("--outcome error,stopped", "failed stopped"),
        ("--outcome interrupted --outcome never-ended", "paused hanging"),
        ("--outcome canceled", ""),
        ("--failures", "failed stopped hanging"),
        ("--feedback Helpful", "good stopped"),
        ("--feedback helpful<0.5", "stopped"),
        ("--feedback >=1", "good"),
        ("--tag tenant:acme --outcome stopped --since 1h", "stopped"),
        ("--until 1h", ""),
    ],
)
def test_each_command_picks_the_same_whole_runs(day, arguments, expected):
    path, names = day
    traces = picked(path, *arguments.split())
    assert " ".join(names[trace] for trace in traces) == expected
    events = sum(json.loads(line)["trace_id"] in traces for line in path.read_text().splitlines())
    assert json.loads(eventbus("stats", "--json", path, *arguments.split()).out)["events"] == events
    assert f"wrote {len(traces)} run" in eventbus("view", path, "-o", path.parent / "page.html", *arguments.split()).err


def test_a_stopped_run_shows_its_tags_its_limit_and_its_feedback(day):
    title, *tree, totals, cause = eventbus("show", day[0], "--outcome", "stopped").out.splitlines()
    assert title.endswith("UTC  tenant:acme") and "feedback helpful  score=0" in tree[-1]
    assert totals.startswith("stopped by budget:llm_calls · ") and cause == "stopped: BudgetExceeded in llm gpt-4o"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--tag acme", 1, "no run has the tag 'acme'; did you mean 'tenant:acme'?"),
        ("--tag TEAM:X", 1, "'TEAM:X' is ambiguous; write 'team:X' or 'team:x'"),
        ("--tool serch", 1, "did you mean 'search'?"),
        ("--model zzz", 1, "no run has the model 'zzz'; there is 'Claude', 'gpt-4o'"),
        ("--feedback kind", 1, "no run has the feedback 'kind'"),
        ("--feedback helpful<0,5", 2, "'helpful<0,5' does not end in a number"),
        ("--outcome broken", 2, "'broken' is not an outcome; choose from ok, failed, stopped"),
        ("--tag=", 2, "--tag: the value is empty"),
        ("--since soon", 2, "'soon' is not a date or a time"),
        ("--since 24", 2, "'24' is not a date"),
        ("--since 1798186725", 2, "'1798186725' is not a date"),
        ("--since 2026-02-30", 2, "'2026-02-30' is not a date"),
        ("--since 99999999999d", 2, "'99999999999d' is not a date"),
        ("--since 1M", 2, "'1M' may be minutes or months"),
        ("--until 01/02/2026", 2, "'01/02/2026' is ambiguous; write 2026-01-02 or 2026-02-01"),
        ("--since 2026-03-14 --until 2026-03-14", 2, "for one whole day give --until the next"),
    ],
)
def test_a_bad_value_is_named(day, arguments, code, message):
    result = eventbus("stats", day[0], *arguments.split())
    assert (result.code, result.out) == (code, "") and message in result.err


def at(nanoseconds, trace_id):
    record_event(EndSpanEvent(span=Span("run", trace_id), owns_span=True, timestamp=nanoseconds))


@pytest.mark.parametrize(
    ("moment", "spellings"),
    [
        ("2026-03-14T00:00Z", "2026-03-14|20260314|2026/3/14|14.03.2026|3/14/2026|14 Mar 2026|march 14, 2026"),
        ("2026-03-14T21:30Z", "2026-03-14t21:30z|2026-03-14 21:30:00 UTC|2026-03-14T23:30+02:00|3/14/2026 9:30 pm"),
        ("2026-03-03T09:05Z", "03/03/2026 9:05| 2026-03-03  09:05 |2026-03-03 04:05 -0500"),
    ],
)
def test_moments_as_people_spell_them(tmp_path, moment, spellings):
    edge = int(datetime.fromisoformat(moment).timestamp()) * 10**9
    with recording(path := tmp_path / "run"):
        at(edge - 1, "before")
        at(edge, "after")
    for spelling in spellings.split("|"):
        assert (picked(path, "--until", spelling), picked(path, "--since", spelling)) == (["before"], ["after"])


@pytest.mark.parametrize("age", ["24h", "24H", "1d", "1 day ago", "1440m", "23h 60min", "1.5 days"])
def test_ages(tmp_path, age):
    with recording(path := tmp_path / "run"):
        at(time.time_ns() - 40 * 3600 * 10**9, "old")
        at(time.time_ns() - 20 * 3600 * 10**9, "new")
    assert picked(path, "--since", age) == ["new"]


def test_events_outside_any_span_go_by_their_own_time(tmp_path):
    with recording(path := tmp_path / "run"):
        record_event(ProgressEvent(title="old", timestamp=0))
        record_event(ProgressEvent(title="new"))
    assert re.findall(r"title=(\w+)", eventbus("show", path, "--since", "1h").out) == ["new"]


@pytest.mark.parametrize("follow", [[], ["--follow"]], ids=["twice", "follow"])
@pytest.mark.parametrize("arguments", [["--outcome", "stopped"], ["--tag", "TENANT:globex"]], ids=" ".join)
def test_a_pipe_is_filtered_and_warned_of_once(day, follow, arguments):
    process = start("show", "-", *follow, *arguments, stdin=subprocess.PIPE, encoding="utf-8")
    out, err = process.communicate("junk\n" + day[0].read_text())
    assert (process.returncode, err.count("skipped line 1")) == (0, 1)
    assert ("BudgetExceeded" in out, "tool charge" in out) == ("stopped" in arguments, "--tag" in arguments)
    assert "helper" not in out


@pytest.mark.parametrize("seed", range(5))
def test_the_filter_and_the_tree_agree_on_outcomes_whatever_lines_are_lost_or_moved(tmp_path, seed):
    draw = random.Random(seed)
    with recording(path := tmp_path / "run"):
        for number in range(1, 31):
            remote = draw.choice([None, traceparent_of(f"{number:032x}")])
            with suppress(ValueError), span("request", traceparent=remote):
                with tool_span("inner"):
                    draw.choice([good_run, failing_run, stopped_run])()
                    background = span("background").start()
                if draw.random() < 0.3:
                    raise ValueError
            background.end(draw.choice([None, KeyError()]))
    lines = [line for line in path.read_text().splitlines(keepends=True) if draw.random() > 0.1 * (seed > 0)]
    if seed > 2:
        draw.shuffle(lines)
    path.write_text("".join(lines))
    runs = read_runs(path)
    for outcome in ("ok", "error", "never ended"):
        assert picked(path, "--outcome", outcome) == [run.trace_id for run in runs if run.outcome == outcome]
