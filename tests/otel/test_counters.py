"""Dollars in Prometheus, through the real exporter, and the manual's alert under the real rule engine."""

import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

import eventbus
from eventbus import MASKED, LlmCompletion, TokenUsage, llm_span, register_event_listeners, span, tool_span
from eventbus.integrations.otel import OpenTelemetryListener
from eventbus.listeners import Budget, BudgetExceeded, Price
from tests.spend import paid_runs

exporter = pytest.importorskip("opentelemetry.exporter.prometheus")
from prometheus_client import generate_latest  # noqa: E402
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

PRICES = {"wire": Price(2, 8, cached=1)}


@contextlib.contextmanager
def scraping(**options):
    """Yields a function from a metric's name, and the labels to group by, to its values."""

    def scrape(name, *labels):
        families = text_string_to_metric_families(generate_latest().decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return {
            tuple(map(sample.labels.get, labels)) if labels else str(sample.labels): sample.value for sample in samples
        }

    meters = MeterProvider([exporter.PrometheusMetricReader()], shutdown_on_exit=False)
    listener = OpenTelemetryListener(
        TracerProvider(), meters, **{"prices": PRICES, "tag_prefixes": ["tenant"]} | options
    )
    try:
        with register_event_listeners([listener], raise_errors=True), register_event_listeners([listener]):
            yield scrape
    finally:
        meters.shutdown()


def ask(model=paid_runs.WIRE, usage=paid_runs.USAGE, tenant="acme"):
    with llm_span(model, "hi", tags=[f"tenant:{tenant}", "plan:pro"]) as call:
        call.set_result(LlmCompletion("ok", usage))


def test_dollars_by_model_provider_and_tenant():
    with scraping() as scrape:
        with span("job", tags=["tenant:acme"]):
            for work in paid_runs.LAYERED:
                work()
            eventbus.record_event(eventbus.ChargeEvent(name="search", cost="0.005"))
            ask(tenant="zeta")
        paid_runs.joined()
        assert scrape("eventbus_cost_total", "gen_ai_request_model", "gen_ai_provider_name", "tag_tenant") == {
            ("wire", "acme", "acme"): pytest.approx(0.00096),
            ("search", "", "acme"): 0.005,
            ("wire", "acme", "zeta"): 0.00024,
            ("wire", "acme", ""): 0.00024,
        }
        assert "pro" not in str(scrape("eventbus_cost_total")).replace("provider", "")


def test_what_the_dollars_lack_is_counted():
    with scraping() as scrape:
        ask()
        ask("unlisted")
        ask(usage=None)
        ask(usage=TokenUsage(1, 1, details={"web_searches": 1}))
        lacking = scrape("eventbus_unpriced_calls_total", "gen_ai_request_model", "eventbus_lacks")
    assert lacking == {("unlisted", "price"): 1, ("wire", "usage"): 1, ("wire", "part"): 1}


def test_tool_calls_by_outcome_and_refusals_by_guard():
    with scraping() as scrape:
        for error in (None, None, KeyError()):
            tool_span("search").start().end(error)
        for limit, work in (("tool_calls", tool_span("search").start), ("llm_calls", ask)):
            with register_event_listeners([Budget(**{limit: 0})]), pytest.raises(BudgetExceeded), span("run"):
                work()
        tools = scrape("eventbus_tool_calls_total", "gen_ai_tool_name", "eventbus_outcome")
        refusals = scrape("eventbus_refusals_total", "eventbus_stopped_by", "gen_ai_request_model")
        assert not scrape("eventbus_unpriced_calls_total")
    assert tools == {("search", "ok"): 2, ("search", "error"): 1}
    assert refusals == {("budget:tool_calls", ""): 1, ("budget:llm_calls", "wire"): 1}


def test_values_past_the_cap_share_a_series_and_no_dollar_is_lost(caplog):
    with scraping(max_label_values=2, tag_prefixes="tenant:") as scrape:
        for tenant in "abcda":
            ask(tenant=tenant)
        assert scrape("eventbus_cost_total", "tag_tenant") == {("a",): 0.00048, ("b",): 0.00024, ("(other)",): 0.00048}
    assert caplog.text.count("tag.tenant has reached max_label_values") == 1


def test_labels_obey_the_masking_policy():
    with scraping(masking=MASKED.derive(hide=["tags"])) as scrape:
        ask()
        assert scrape("eventbus_cost_total", "tag_tenant") == {("",): 0.00024}


@pytest.mark.parametrize("time_chunks", [True, False])
def test_the_histogram_of_later_chunks_has_a_switch(time_chunks):
    with scraping(time_chunks=time_chunks) as scrape:
        paid_runs.joined()
        first, later = (
            sum(scrape(f"gen_ai_client_operation_{name}_seconds_count").values())
            for name in ("time_to_first_chunk", "time_per_output_chunk")
        )
        assert eventbus.get_event_listeners()[0].first_chunk_only is not time_chunks
    assert (first, later) == (1, int(time_chunks))


@pytest.mark.parametrize("meters", [None, NoOpMeterProvider()])
def test_with_no_meter_it_wants_only_first_chunks(meters):
    assert OpenTelemetryListener(TracerProvider(), meters).first_chunk_only is True


@pytest.mark.parametrize("options", [{"tag_prefixes": [""]}, {"tag_prefixes": [1]}, {"max_label_values": 0}])
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        OpenTelemetryListener(**options)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_the_manuals_alert_fires_for_the_tenant_that_overspends(tmp_path):
    manual = Path(__file__).parents[2].joinpath("docs/deploy.md").read_text()
    (tmp_path / "rules.yml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    with scraping() as _:
        ask(usage=TokenUsage(500_000, 0))
        ask(tenant="zeta")
        lines = [line for line in generate_latest().decode().splitlines() if line.startswith("eventbus_cost")]
    # Each tenant makes its call once a minute.
    series = [{"series": name, "values": f"0+{value}x60"} for name, value in (line.rsplit(" ", 1) for line in lines)]
    alerts = [
        {"eval_time": time, "alertname": "TenantOverspends", "exp_alerts": expected}
        for time, expected in (("5m", []), ("60m", [{"exp_labels": {"tag_tenant": "acme"}}]))
    ]
    tests = [{"interval": "1m", "input_series": series, "alert_rule_test": alerts}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": tests}))
    for command in (["check", "rules", "rules.yml"], ["test", "rules", "test.yml"]):
        run = subprocess.run(["promtool", *command], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
