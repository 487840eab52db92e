import html
import json
import random
from contextlib import suppress
from decimal import Decimal

import pytest

from eventbus import (
    UNMASKED,
    ChargeEvent,
    FeedbackEvent,
    LlmCompletion,
    LlmModel,
    ProgressEvent,
    RunStopped,
    TokenUsage,
    agent_span,
    llm_span,
    model_span,
    record_event,
    register_event_listeners,
    span,
    tool_span,
)
from eventbus.listeners import Budget, Price, Quota, RunStats
from eventbus.recording import read_runs
from tests.cli.commands import eventbus
from tests.recording.runs import VERSION_1, ask, failing_run, good_run, recording, stopped_run

PRICES = {"gpt-4o": Price(2, 10), "embedder": Price(1, 0)}
PRICE_OPTIONS = ["--price", "gpt-4o=2,10", "--price", "embedder=1,0"]
HOUR = 3600 * 10**9


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def every_kind_of_spend():
    model = LlmModel("gpt-4o", "openai")
    with agent_span("helper", tags=["tenant:acme"]):
        ask()
        with tool_span("search"):
            with model_span("embeddings", "embedder", "text") as call:
                call.set_result(None, token_usage=TokenUsage(1_000_000))
            record_event(ChargeEvent(name="search fee", cost="0.25"))
        with llm_span(model, "in the background") as queued:
            queued.set_result(LlmCompletion("", finish_reason="queued"))
        with model_span("background", model, already_spent=True, replaces=queued.span.span_id) as late:
            late.set_result(None, token_usage=TokenUsage(2000, 200, details={"web_searches": 0}))


def test_a_masked_recording_costs_what_the_live_run_did(path):
    live = RunStats(prices=PRICES)
    with recording(path), register_event_listeners([live]):
        every_kind_of_spend()
    [run] = read_runs(path, prices=PRICES)
    assert (run.cost, run.cost_is_partial, run.input_tokens) == (live.cost, False, 1_003_000)
    assert [(one.depth, one.kind, one.name, str(one.cost), str(one.total_cost)) for one in run.spans] == [
        (0, "agent", "helper", "0", "1.259"),
        (1, "llm", "gpt-4o", "0.003", "0.003"),
        (1, "tool", "search", "0", "1.25"),
        (2, "embeddings", "embedder", "1", "1"),
        (2, "charge", "search fee", "0.25", "0.25"),
        (1, "llm", "gpt-4o", "0", "0"),
        (1, "background", "gpt-4o", "0.006", "0.006"),
    ]
    report = json.loads(eventbus("stats", "--json", path, *PRICE_OPTIONS).out)
    for key in ("cost", "charges", "usage", "usage_details", "calls_missing_usage", "calls_missing_price"):
        assert report[key] == live.to_dict()[key]
    shown = eventbus("show", path, *PRICE_OPTIONS).out
    assert shown.splitlines()[-1].endswith("1,003,000 in, 300 out · $1.26")
    assert "charge search fee" in shown and "embeddings embedder" in shown
    row = next(line.split() for line in eventbus("stats", path, *PRICE_OPTIONS).out.splitlines() if "embedder" in line)
    assert (row[1], row[-1]) == ("1", "$1.00")


def test_a_span_that_a_request_replaces_is_no_call_and_no_gap(path):
    live = RunStats(prices=PRICES)
    with (
        recording(path),
        register_event_listeners([live]),
        llm_span("gpt-4o", "outer"),
        register_event_listeners([lambda event: None]),  # which keeps the request from joining the outer span
        llm_span("gpt-4o", "inner").as_request() as request,
    ):
        request.set_result(LlmCompletion("", TokenUsage(1000, 100)))
    [run] = read_runs(path, prices=PRICES)
    assert (run.cost, run.cost_is_partial, live.llm_calls.total) == (live.cost, False, 1)
    assert [(one.cost, one.cost_is_partial) for one in run.spans] == [(0, False), (live.cost, False)]
    assert eventbus("show", path, *PRICE_OPTIONS).out.endswith("1,000 in, 100 out · $0.003\n")


def test_a_partly_priced_call_and_its_details_are_shown(path):
    pytest.importorskip("genai_prices")
    with recording(path), llm_span(LlmModel("gpt-4o", "openai"), "hi") as call:
        call.set_result(LlmCompletion("", TokenUsage(1000, 100, details={"carrier_pigeons": 2})))
    [run] = read_runs(path)
    assert (run.cost, run.cost_is_partial) == (Decimal("0.0035"), True)
    assert "at least $0.0035 (1 call partly priced)" in eventbus("show", path).out
    table = eventbus("stats", path).out
    assert ">= $0.0035" in table and "2 carrier_pigeons" in table


def test_a_spans_row_has_what_an_invoice_is_checked_by(path):
    usage = TokenUsage(1000, 100, cached_tokens=600, cache_write_tokens=300)
    with recording(path), span("run"), llm_span(LlmModel("gpt-4o", "openai"), "hi") as call:
        call.set_result(LlmCompletion("", usage, response_id="resp_1"))
    columns = "provider", "response_id", "cached_tokens", "cache_write_tokens"
    rows = [[one.to_dict()[column] for column in columns] for one in read_runs(path)[0].spans]
    assert rows == [[None, None, 0, 0], ["openai", "resp_1", 600, 300]]


def test_a_call_that_never_ended_makes_the_cost_partial(path):
    with recording(path), span("run"):
        ask()
        llm_span("gpt-4o", "hi").start()
    assert read_runs(path, prices=PRICES)[0].cost_is_partial
    assert "at least $0.003" in eventbus("show", path, *PRICE_OPTIONS).out.splitlines()[-1]


def test_what_is_recorded_later_changes_neither_duration_nor_outcome(path, tmp_path):
    with recording(path), span("run") as run:
        ask()
    [before] = read_runs(path)
    later = before.timestamp + HOUR
    with recording(tmp_path / "later"):
        record_event(FeedbackEvent(name="helpful", score=0, traceparent=run.span.traceparent, timestamp=later))
        record_event(ProgressEvent(title="late", span=run.span, timestamp=later))
    [after] = read_runs([tmp_path / "later", path])
    assert (after.to_dict(), after.feedback[0].score) == (before.to_dict(), 0)
    shown = eventbus("show", tmp_path / "later", path).out
    assert "feedback helpful  score=0" in shown
    assert shown.splitlines()[-1] == eventbus("show", path).out.splitlines()[-1]


@pytest.mark.parametrize(("block", "outcome"), [(span, "ok"), (agent_span, "stopped")])
def test_a_run_that_went_on_after_a_refusal_was_stopped_only_if_an_agent_was(path, block, outcome):
    with recording(path), span("request"):
        with register_event_listeners([Budget(llm_calls=0)]), suppress(RunStopped), block("attempt"):
            ask()
        ask()
    assert read_runs(path)[0].outcome == outcome
    verdict = "ok, 1 call refused" if outcome == "ok" else "stopped by budget:llm_calls"
    assert f"\n{verdict} · " in eventbus("show", path, "--outcome", outcome).out


def embed():
    with model_span("embeddings", "embedder", "text") as call:
        call.set_result(TokenUsage(10, 0))


def test_an_embedding_that_got_through_at_its_second_try_stopped_nothing(path):
    budget = Budget(tokens=100, reserve=lambda start: TokenUsage(60, 0))
    with recording(path), register_event_listeners([budget]), span("index"):
        in_flight = model_span("embeddings", "embedder", "text").start()
        with pytest.raises(RunStopped) as refusal:
            embed()
        in_flight.set_result(TokenUsage(10, 0))
        in_flight.end()
        embed()
    assert (refusal.value.temporary, read_runs(path)[0].outcome) == (True, "ok")


def test_an_embedding_does_not_make_up_for_a_refused_reply(path, tmp_path):
    quota = Quota("acme", llm_calls=0, period="day", store=tmp_path / "quotas.db")
    with recording(path), register_event_listeners([quota]), span("request"):
        with suppress(RunStopped):
            ask()
        embed()
    assert read_runs(path)[0].stopped_by == "quota:llm_calls"


def test_lines_may_come_in_any_order(path):
    with recording(path):
        good_run(), failing_run(), stopped_run(), every_kind_of_spend()
    expected = [run.to_dict() for run in read_runs(path, prices=PRICES)]
    lines = path.read_text().splitlines(keepends=True) * 2
    random.Random(0).shuffle(lines)
    path.write_text("".join(lines))
    assert [run.to_dict() for run in read_runs(path, prices=PRICES)] == expected


def test_rows_load_into_pandas(path):
    pandas = pytest.importorskip("pandas")
    with recording(path):
        every_kind_of_spend(), stopped_run("tenant:globex"), ask("home-made")
    runs = read_runs(path, prices=PRICES)
    for rows in ([run.to_dict() for run in runs], [one.to_dict() for run in runs for one in run.spans]):
        table = pandas.DataFrame(rows)
        assert table.groupby("tag_tenant").cost.sum().to_dict() == pytest.approx({"acme": 1.259, "globex": 0.003})
        assert (table.cost.isna().sum(), table.timestamp.dt.year.min() > 2000) == (1, True)


def test_a_notebook_gets_the_viewer_in_a_frame_that_content_cannot_leave(path):
    with recording(path, UNMASKED), tool_span('"></iframe><b>', {"note": "</script>"}):
        pass
    frame = read_runs(path)[0]._repr_html_()
    assert (frame.count("<"), frame.count('"'), 'sandbox="allow-scripts"' in frame) == (2, 8, True)
    assert "<!doctype html>" in html.unescape(frame).lower()


def test_version_1():
    runs = read_runs(VERSION_1)
    assert sum(len(run.events) for run in runs) == len(VERSION_1.read_text().splitlines())
    assert "error" in {run.outcome for run in runs}


def test_a_run_whose_beginning_was_rotated_away_does_not_pass_for_whole(path):
    with recording(path, max_bytes=4000, backups=1), span("long"):
        for _ in range(20):
            ask()
    files = f"{path}*"
    [run] = read_runs(files, prices=PRICES)
    assert run.cost_is_partial and 0 < run.input_tokens < 20_000
    assert " · at least $" in eventbus("show", files, "--price", "gpt-4o=2,10").out.splitlines()[-1]
    assert "at least $" in run._repr_html_()
