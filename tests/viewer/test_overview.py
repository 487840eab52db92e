"""The total of the listed runs, the overview, and the leads to a run's costliest and slowest span."""

import json
from contextlib import suppress
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from eventbus import ChargeEvent, JobLostEvent, record_event, span, tool_span
from eventbus._text import format_cost
from tests.cli.commands import eventbus
from tests.recording.runs import ask, recording
from tests.viewer.reading import follow, names, selected
from tests.viewer.timing import retime

PRICES = ("--price", "gpt-4o=2,10", "--price", "small=1,0")
HOUR = 3600


@pytest.fixture
def overview(view, path):
    with recording(path):
        with span("first", tags=["tenant:acme", "plan:pro", "beta"]):
            ask(), ask("small")
        with suppress(KeyError), span("broken", tags=["tenant:acme", "plan:free"]):
            ask()
            raise KeyError
        with span("unpriced", tags=["tenant:globex", "plan:pro"]):
            ask(), ask("home-made")
        with span("nightly"):
            record_event(ChargeEvent(name="fee", cost="0.5"))
            for tenant in ("acme", "initech"):
                with span("part", tags=[f"tenant:{tenant}"]):
                    ask()
    times = {"first": 0, "broken": 60, "unpriced": 10 * HOUR, "nightly": 30 * HOUR}
    retime(path, {name: (start, 2) for name, start in times.items()})
    page = view(path, *PRICES)
    page.click("#open-overview")
    return page


def table(page, title):
    panel = page.locator("#overview section", has=page.get_by_role("heading", name=f"By {title}", exact=True))
    return dict(zip(*(panel.locator(part).all_inner_texts() for part in (".name", ".amount")), strict=True))


def choose(page, label):
    page.get_by_title(f"List the runs with {label}", exact=True).click()


def test_the_total_is_that_of_the_listed_runs(overview):
    total = overview.locator("#total")
    expect(total).to_have_text("≥ $0.516")
    overview.fill("#search", "first")
    expect(total).to_have_text("$0.004")
    overview.fill("#search", "nothing of the kind")
    expect(total).to_have_text("$0.00")
    expect(overview.locator("#overview")).to_contain_text("No run matches")


def test_cost_by_model_and_by_tag(overview):
    assert table(overview, "model") == {
        "gpt-4o": "$0.015",
        "small": "$0.001",
        "home-made": "$ ?",
        "other costs": "$0.50",
    }
    assert table(overview, "plan") == {"pro": "≥ $0.007", "free": "$0.003", "none": "$0.506"}
    assert table(overview, "tag") == {"beta": "$0.004"}


def test_a_tenants_cost_is_the_one_that_stats_gives(overview, path):
    rows = json.loads(eventbus("stats", path, "--by", "tenant", "--json", *PRICES).out)["rows"]
    expected = {
        row["by"]["tenant"].strip("()"): "≥ " * row["calls_missing_price"] + format_cost(Decimal(row["cost"]))
        for row in rows
    }
    assert table(overview, "tenant") == expected and expected["acme"] == "$0.01"
    for tenant in ("initech", "acme"):
        overview.select_option("#tag", f"tenant:{tenant}")
        assert (overview.inner_text("#total"), table(overview, "tenant")) == (
            expected[tenant],
            {tenant: expected[tenant]},
        )
    expect(overview.locator("#overview")).to_contain_text("Of 1 shared run, only the part of tenant:acme counts")


def test_a_total_is_rounded_as_in_the_terminal(view, path):
    costs = ["0.01075", "0.01085", "0.0000000001234", "0.9996", "2.675", "1234567.125", "0"]
    with recording(path):
        for number, cost in enumerate(costs):
            with span("job", tags=[f"case:{number}"]):
                record_event(ChargeEvent(name="fee", cost=cost))
    page = view(path)
    page.keyboard.press("o")
    assert table(page, "case") == {str(number): format_cost(Decimal(cost)) for number, cost in enumerate(costs)}


def test_a_run_that_lacks_its_beginning_makes_its_rows_partial(view, path):
    with recording(path), span("job", tags=["tenant:acme"]):
        ask()
    path.write_text("".join(path.read_text().splitlines(keepends=True)[1:]))
    page = view(path, *PRICES)
    page.keyboard.press("o")
    assert (page.inner_text("#total"), table(page, "tenant")) == ("≥ $0.003", {"acme": "≥ $0.003"})


def test_a_lost_job_makes_its_tenants_cost_partial(view, path):
    with recording(path), span("job", tags=["tenant:acme"]):
        ask()
        record_event(JobLostEvent(reason="its worker died"))
    page = view(path, *PRICES)
    page.keyboard.press("o")
    assert (page.inner_text("#total"), table(page, "tenant")) == ("≥ $0.003", {"acme": "≥ $0.003"})


def test_clicks_narrow_the_list_and_a_reload_keeps_them(overview):
    choose(overview, "pro")
    assert names(overview, "runs") == ["first", "unpriced"]
    choose(overview, "acme")
    choose(overview, "small")
    overview.reload()
    assert overview.locator("#overview .filter").all_inner_texts() == ["plan:pro", "tenant:acme", "small"]
    assert names(overview, "runs") == ["first"]
    for label in ("plan:pro", "small"):
        overview.locator("#overview").get_by_role("button", name=f"Remove the filter {label}").click()
    assert names(overview, "runs") == ["first", "broken", "nightly"]
    overview.locator("#runs .row").nth(1).click()
    assert selected(overview) == "broken"
    expect(overview.locator("#overview")).to_be_hidden()


def bars(page):
    return [bar.get_attribute("aria-label") for bar in page.locator(".column button").all()]


def test_the_chart_has_each_periods_cost_and_failures(overview):
    assert bars(overview) == [
        "1970-01-01 00:00 – 01:00 UTC · $0.007 · 2 runs",
        "1970-01-01 00:00 – 01:00 UTC · 1 run with a failure",
        "1970-01-01 10:00 – 11:00 UTC · ≥ $0.003 · 1 run",
        "1970-01-02 06:00 – 07:00 UTC · $0.506 · 1 run",
    ]
    choose(overview, "pro")
    first, second = (bar.bounding_box()["height"] for bar in overview.locator(".column .spent i").all())
    assert second / first == pytest.approx(3 / 4, abs=0.01)


def test_a_failure_is_marked_when_it_happened_and_its_bar_lists_that_run(view, path):
    with recording(path):
        for name in ("long", "short"):
            with suppress(KeyError), span(name):
                raise KeyError
    retime(path, {"long": (0, 30 * HOUR + 5), "short": (60, 1)})
    page = view(path)
    page.keyboard.press("o")
    assert bars(page)[-1] == "1970-01-02 06:00 – 07:00 UTC · 1 run with a failure"
    page.locator(".column .failed").last.click()
    page.reload()
    assert names(page, "runs") == ["long"]


def test_a_click_on_a_bar_lists_as_many_runs_as_it_says(overview):
    follow(overview, "view=overview&since=1970-01-01T00:00:30")
    assert bars(overview)[0].endswith("· 1 run")
    overview.locator("button.spent").first.click()
    overview.reload()
    assert names(overview, "runs") == ["broken"]
    overview.go_back()
    expect(overview.locator("#run-count")).to_have_text("3 of 4 runs")


def test_many_tags_are_shown_the_costliest_first_and_the_rest_on_request(view, path):
    with recording(path):
        for number in range(12):
            with span("job", tags=[f"user:{number}@example.com"]):
                record_event(ChargeEvent(name="fee", cost=number))
    page = view(path)
    page.keyboard.press("o")
    assert list(table(page, "user")) == [f"{number}@example.com" for number in range(11, 3, -1)]
    page.get_by_role("button", name="Show more (4 left)").click()
    assert len(table(page, "user")) == 12


def test_a_long_run_leads_to_its_costliest_and_its_slowest_span(view, path):
    with recording(path), span("whole"):
        for _ in range(100):
            ask("small")
        with span("waiting"), tool_span("crawl"):
            ask()
    retime(path, {"whole": (0, 10), "waiting": (1, 8), "crawl": (2, 6)})
    page = view(path, *PRICES)
    assert page.locator(".lead").all_text_contents() == ["costliestgpt-4o$0.003", "slowestcrawl6 s"]
    page.get_by_role("button", name="slowest").click()
    assert selected(page) == "crawl"
    page.keyboard.press("c")
    assert selected(page) == "gpt-4o"
