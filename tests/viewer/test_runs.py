"""The list of runs, and a run's summary."""

import io
from contextlib import suppress
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from eventbus import (
    MASKED,
    UNMASKED,
    FeedbackEvent,
    LlmCompletion,
    RunStopped,
    agent_span,
    llm_span,
    record_event,
    register_event_listeners,
    span,
    tool_span,
)
from eventbus.listeners import Budget
from eventbus.recording import read_runs
from tests.cli.commands import eventbus
from tests.recording.runs import ask, failing_run, recording
from tests.viewer.reading import follow, names, pick, selected
from tests.viewer.timing import retime

PRICE = ("--price", "gpt-4o=2,10")


def record_day(path, masking=UNMASKED):
    with recording(path, masking):
        with agent_span("cheap", {"question": "Where is my parcel?"}, tags=["tenant:acme"]):
            ask()
        with agent_span("dear", tags=["tenant:globex", "plan:pro"]):
            ask(usage=(10**6, 0))
        with span("free", tags=["tenant:acme"]):
            pass
        with suppress(RunStopped), register_event_listeners([Budget(llm_calls=1)]), agent_span("greedy"):
            ask()
            ask()
        failing_run("broken")
    retime(path, {"cheap": (0, 9), "dear": (10, 2), "free": (20, 3), "greedy": (30, 1), "broken": (40, 4)})


@pytest.fixture
def day(view, path):
    record_day(path)
    return view(path, *PRICE)


def test_a_row_has_its_cost_tags_and_a_hint(day):
    rows = day.locator("#runs .row")
    for text in ("$0.003", "tenant:acme", "Where is my parcel?", "9 s"):
        expect(rows.first).to_contain_text(text)
    assert rows.nth(1).locator(".chip").all_inner_texts() == ["tenant:globex", "plan:pro"]
    expect(rows.nth(1).locator(".hint")).to_have_text("what is the launch code?")
    expect(rows.nth(2)).not_to_contain_text("$")


@pytest.mark.parametrize(("recorded", "shown"), [(MASKED, "unmasked"), (UNMASKED, "masked")])
def test_masked_content_gives_no_hint_and_tags_stay(view, path, recorded, shown):
    record_day(path, recorded)
    page = view(path, "--masking", shown)
    assert page.locator(".hint").count() == 0 and "parcel" not in page.content()
    expect(page.locator("#runs")).to_contain_text("tenant:acme")


def test_a_hint_is_what_the_user_said_last_and_is_redacted(view, path):
    chat = [{"role": role, "content": text} for role, text in [("user", "hi"), ("user", "I am a@b.com"), ("tool", "x")]]
    with recording(path, UNMASKED), llm_span("m", chat):
        pass
    hint = view(path).locator(".hint").inner_text()
    assert hint.startswith("I am ") and "a@b.com" not in hint


@pytest.mark.parametrize(
    ("order", "first"), [("newest", ["broken", "greedy"]), ("slowest", ["cheap", "broken"]), ("costliest", ["dear"])]
)
def test_sorting_starts_at_the_top(day, order, first):
    day.select_option("#sort", order)
    assert names(day, "runs")[: len(first)] == first
    expect(day.locator("#run-summary h2")).to_have_text(first[0])


def test_filters_combine_and_are_counted(day):
    day.select_option("#tag", "tenant:acme")
    assert names(day, "runs") == ["cheap", "free"]
    expect(day.locator("#run-count")).to_have_text("2 of 5 runs")
    day.select_option("#outcome", "failed")
    expect(day.locator("#trace")).to_contain_text("No run matches")
    day.get_by_role("button", name="Clear filters").click()
    pick(day, "dear", "runs")
    day.get_by_role("button", name="plan:pro").click()
    assert names(day, "runs") == ["dear"]


def choices(page, name):
    return page.locator(f"#{name} option").all_text_contents()[1:]


def test_each_choice_counts_what_it_would_list(day):
    day.select_option("#tag", "tenant:acme")
    assert choices(day, "outcome") == ["cancelled (0)", "failed (0)", "ok (2)", "stopped (0)"]
    assert choices(day, "tag") == ["plan:pro (0)", "tenant:acme (2)", "tenant:globex (1)"]
    day.fill("#search", "parcel")
    assert choices(day, "outcome")[2] == "ok (1)"
    assert choices(day, "tag") == ["plan:pro (0)", "tenant:acme (1)", "tenant:globex (0)"]


def test_with_two_tags_chosen_another_tenant_takes_the_place_of_the_first(view, path):
    with recording(path):
        for name, plan in (("acme", "pro"), ("globex", "pro"), ("globex", "free")):
            with span(f"{name} {plan}", tags=[f"tenant:{name}", f"plan:{plan}"]):
                pass
    page = view(path)
    for tag in ("tenant:acme", "plan:pro"):
        page.select_option("#tag", tag)
    assert choices(page, "tag")[-1] == "tenant:globex (1)"
    page.select_option("#tag", "tenant:globex")
    assert names(page, "runs") == ["globex pro"]


def test_each_filter_lists_the_runs_that_the_command_line_picks(view, path):
    record_day(path)
    with recording(path), suppress(KeyError), agent_span("both"), register_event_listeners([Budget(llm_calls=1)]):
        with llm_span("gpt-4o", "hi") as call:
            call.set_result(LlmCompletion("ho", model_id="gpt-4o-2024-08-06"))
        with suppress(RunStopped):
            ask()
        raise KeyError
    page = view(path)
    tenants = [("tag", "tenant:acme"), ("tag", "tenant:globex")]
    outcomes = ([("outcome", word)] for word in ("ok", "failed", "stopped"))
    for filters in (*outcomes, tenants, [*tenants, ("tag", "plan:pro")], [("model", "gpt-4o-2024-08-06")]):
        picked = eventbus("extract", path, *(f"--{name}={value}" for name, value in filters)).out
        follow(page, urlencode(filters))
        assert names(page, "runs") == [run.name for run in read_runs(io.StringIO(picked))]
    follow(page, "outcome=stopped")
    assert names(page, "runs") == ["greedy", "both"]


def test_a_chosen_tag_can_be_read_whole(view, path):
    tags = ["tenant:northwind-traders", "tenant:" + "a-very-long-name-" * 5]
    with recording(path), span("job", tags=tags):
        pass
    page = view(path)
    page.select_option("#tag", tags[0])
    assert page.locator("#tag").bounding_box()["width"] > 250
    page.select_option("#tag", tags[1])
    chip = page.locator("#chosen .chip")
    assert chip.inner_text() == tags[1] and chip.evaluate("chip => chip.scrollWidth <= chip.clientWidth")


def test_a_stopped_run_shows_its_limit_and_is_easy_to_list(day):
    day.keyboard.press("f")
    assert names(day, "runs") == ["greedy", "broken"]
    day.select_option("#outcome", "stopped")
    assert names(day, "runs") == ["greedy"]
    expect(day.locator("#runs .row")).to_contain_text("stopped by budget:llm_calls")
    expect(day.locator("#cause")).to_contain_text("limit of 1")
    assert day.locator("#spans .state").all_inner_texts() == ["stopped", "refused"]


@pytest.mark.parametrize("where", ["#run-summary .state", "#runs .verdict"])
def test_a_click_on_handled_errors_goes_to_each_in_turn(view, path, where):
    with recording(path), agent_span("patient"):
        with suppress(KeyError), span("outer"), tool_span("first"):
            raise KeyError
        with suppress(ValueError), tool_span("second"):
            raise ValueError
    page = view(path)
    expect(page.locator(where)).to_contain_text("2 errors handled")
    for expected in ("first", "second", "first"):
        page.locator(where).click()
        assert selected(page) == expected


def test_a_click_on_a_refusal_that_the_run_outlived_goes_there(view, path):
    with recording(path), span("whole"):
        with register_event_listeners([Budget(llm_calls=0)]), suppress(RunStopped):
            ask("dear")
        ask("cheap")
    page = view(path)
    page.get_by_role("button", name="1 call refused").click()
    assert selected(page) == "dear"


def test_a_click_on_a_span_that_never_ended_goes_there(view, path):
    with recording(path), span("whole"):
        with suppress(KeyError), tool_span("handled"):
            raise KeyError
        with span("lost"):
            pass
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:-2], lines[-1]]))
    page = view(path)
    for expected in ("handled", "lost"):
        page.get_by_role("button", name="1 span never ended").click()
        assert selected(page) == expected


def test_later_feedback_shows_with_its_run_and_leaves_the_timeline_alone(view, path):
    with recording(path, UNMASKED):
        with span("answer") as run:
            pass
        late = run.span.traceparent, 2**62
        record_event(
            FeedbackEvent(name="helpful", score=0, comment="too vague", traceparent=late[0], timestamp=late[1])
        )
    page = view(path)
    expect(page.locator("#runs .row")).to_contain_text("helpful: 0")
    bar, track = (page.locator(f"#spans {part}").first.bounding_box() for part in (".bar", ".track"))
    assert bar["width"] == pytest.approx(track["width"], abs=1)
    page.get_by_role("button", name="too vague").click()
    assert selected(page) == "helpful"
    expect(page.locator("#details")).to_contain_text("score0")
    assert "too vague" not in view(path, "--masking", "masked").content()


def test_feedback_on_a_run_that_was_not_recorded(view, path):
    with recording(path):
        record_event(FeedbackEvent(name="helpful", score=1, traceparent=f"00-{'a' * 32}-{'b' * 16}-01"))
    expect(view(path).locator("#runs .row")).to_contain_text("helpful: 1")
