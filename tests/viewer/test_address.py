"""Links, reloads and Back, and copying."""

import html

import pytest
from playwright.sync_api import expect

from eventbus import UNMASKED, llm_span, tool_span
from eventbus.recording import read_runs
from tests.cli.commands import eventbus
from tests.recording.runs import failing_run, good_run, recording
from tests.viewer.reading import follow, names, pick, section, selected


def paste(page, into="#search"):
    page.locator(into).fill("")
    page.keyboard.press("Control+v")
    return page.locator(into).input_value()


def test_a_reload_lands_on_the_same_span_search_and_filters(page):
    page.select_option("#sort", "newest")
    page.select_option("#outcome", "failed")
    page.fill("#search", "launch code")
    pick(page, "gpt-4o")
    page.reload()
    assert (selected(page), names(page, "runs")) == ("gpt-4o", ["booker"])
    assert [page.input_value(name) for name in ("#search", "#sort")] == ["launch code", "newest"]


def test_back_undoes_a_click_or_a_whole_spell_of_typing_or_moving(page):
    pick(page, "helper", "runs")
    page.locator("#spans").focus()
    page.keyboard.type("jj/")
    page.keyboard.type("bank")
    for expected in ("search", "helper", "charge"):
        page.go_back()
        expect(page.locator("#details h2")).to_have_text(expected)
        assert page.input_value("#search") == ""
    page.go_forward()
    expect(page.locator("#details h2")).to_have_text("helper")


def test_a_copied_link_names_an_event_too(page):
    pick(page, "retry")
    page.get_by_role("button", name="Copy link").click()
    expect(page.locator("#run-summary .copy")).to_have_text("Copied")
    link = paste(page)
    page.goto("about:blank")
    page.goto(link)
    assert selected(page) == "retry"


def test_a_link_can_be_made_from_the_start_of_a_trace_id(view, path):
    with recording(path):
        trace_id = good_run()
        failing_run()
    page = view(path)
    page.goto(f"{page.url}#run={trace_id[:8]}")
    expect(page.locator("#details h2")).to_have_text("helper")


def test_a_link_to_what_is_not_there_says_so(page):
    page.goto(page.url + "#run=nothing&sort=constructor&tag=%ZZ")
    expect(page.get_by_role("alert")).to_contain_text("a run that is not in this page")
    assert selected(page) == "charge"
    pick(page, "lookup")
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("hiding", ["failures=1", "outcome=failed", "q=bank", "until=2001-01-01"])
def test_a_link_whose_filter_hides_its_run_still_lands_there(page, path, hiding):
    run = read_runs(path)[0]
    follow(page, f"run={run.trace_id}&span={run.spans[-1].span_id}&{hiding}")
    assert (selected(page), names(page, "runs")) == ("search", ["helper", "booker"])
    expect(page.get_by_role("alert")).to_contain_text("filters hid its run")


@pytest.mark.parametrize("name", ["tag", "outcome", "model", "since", "sort"])
def test_a_link_with_an_unknown_filter_says_so(page, name):
    follow(page, f"{name}=nope")
    expect(page.get_by_role("alert")).to_have_text(f"The link's {name} “nope” is not in this page.")


def test_a_links_time_is_in_utc_unless_it_has_an_offset(browser, page):
    with browser.new_page(timezone_id="Asia/Tokyo", offline=True) as abroad:
        for day, time in enumerate(["T09:30", " 09:30", "+9:30:00 UTC", "t09:30Z", "T11:30+02:00", " 04:30-05"], 1):
            abroad.goto(f"{page.url}#since=2026-03-0{day}{time}")
            expect(abroad.locator("#chosen")).to_have_text(f"since 2026-03-0{day} 09:30 UTC")


def test_a_link_can_turn_failures_off(page):
    for value, count in (("0", 2), ("false", 2), ("1", 1)):
        follow(page, f"failures={value}")
        assert len(names(page, "runs")) == count


def test_a_spans_id_is_enough_for_a_link(page, path):
    good, bad = read_runs(path)
    for rest in ("", f"&run={bad.trace_id}"):
        follow(page, f"span={good.spans[-1].span_id.upper()}{rest}")
        assert selected(page) == "search"
        expect(page.get_by_role("alert")).to_be_hidden()
    follow(page, "span=0123")
    expect(page.get_by_role("alert")).to_contain_text("a span that is not in this page")


def test_a_reload_keeps_a_search_that_finds_nothing(page):
    page.fill("#search", "no such thing")
    page.reload()
    assert (page.input_value("#search"), names(page, "runs")) == ("no such thing", [])


def test_a_whole_prompt_is_copied_with_its_roles(view, path):
    chat = [{"role": ("user", "assistant")[number % 2], "content": f"line {number}"} for number in range(120)]
    with recording(path, UNMASKED), llm_span("m", chat):
        pass
    page = view(path)
    section(page, "Prompt").get_by_role("button", name="Copy all").click()
    expect(section(page, "Prompt")).to_contain_text("Copied")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    assert paste(page, "textarea") == "\n\n".join(f"{one['role']}:\n{one['content']}" for one in chat)
    assert view(path, "--masking", "masked").get_by_role("button", name="Copy all").count() == 0


def test_copy_takes_all_of_a_long_text(view, path):
    with recording(path, UNMASKED), tool_span("t") as tool:
        tool.set_result(text := "word " * 1000 + "end")
    page = view(path)
    section(page, "Result").get_by_role("button", name="Copy").click()
    expect(section(page, "Result")).to_contain_text("Copied")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    assert paste(page, "textarea") == text


@pytest.mark.parametrize("sandbox", ["", 'sandbox="allow-scripts"'])
def test_in_a_notebooks_frame_it_works_and_leaves_the_history_alone(browser, path, tmp_path, sandbox):
    with recording(path, UNMASKED):
        good_run()
    eventbus("view", path, "-o", tmp_path / "page.html")
    source = html.escape((tmp_path / "page.html").read_text("utf-8"))
    with browser.new_page(offline=True) as page:
        problems = []
        page.on("pageerror", lambda error: problems.append(error))
        page.set_content(f'<input><iframe {sandbox} width="1200" height="600" srcdoc="{source}"></iframe>')
        frame, before = page.frame_locator("iframe"), page.evaluate("history.length")
        pick(frame, "search")
        section(frame, "Result").get_by_role("button", name="Copy").click()
        expect(section(frame, "Result")).to_contain_text("Copied")
        assert frame.get_by_role("button", name="Copy link").count() == 0
        frame.locator("#theme").click()
        expect(frame.locator("html")).to_have_attribute("data-theme", "dark")
        frame.locator("#open-overview").click()
        frame.get_by_title("List the runs with gpt-4o").click()
        expect(frame.locator("#overview .filter")).to_have_text("gpt-4o")
        assert (paste(page, "input"), page.evaluate("history.length"), problems) == ("nothing", before, [])
