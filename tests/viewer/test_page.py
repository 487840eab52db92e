import json
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from eventbus import UNMASKED, CustomEvent, agent_span, llm_span, record_event, span, tool_span
from tests.cli.commands import eventbus
from tests.recording.runs import SECRET, VERSION_1, recording
from tests.viewer.reading import names, search, selected


def test_it_opens_on_the_root_cause(page):
    assert names(page, "runs") == ["helper", "booker"]
    assert names(page, "spans") == ["booker", "lookup", "retry", "gpt-4o", "payments", "charge"]
    expect(page.locator("#cause")).to_contain_text("TimeoutError in tool charge")
    assert selected(page) == "charge"
    expect(page.locator("#details .failure")).to_contain_text("the bank is silent")
    expect(page.locator("#details .failure")).to_contain_text("in failing_run")


def test_a_click_shows_messages_usage_and_events(page):
    page.locator("#runs .row").first.click()
    page.locator("#spans .row", has_text="gpt-4o").click()
    for text in (f"what is {SECRET}?", "no idea", "1,000", "$0.003", "3 events"):
        expect(page.locator("#details")).to_contain_text(text)
    page.locator("summary", has_text="LlmGenerationResponseEvent").click()
    expect(page.locator("#details details[open]")).to_contain_text("completion.token_usage.output_tokens100")


def test_bars_are_placed_by_time(view, path):
    with recording(path), span("whole"), span("part"):
        pass
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record, at in zip(records, [0, 1, 3, 4], strict=True):
        record["timestamp"] = at * 10**9
    records[2]["duration_ns"], records[3]["duration_ns"] = 2 * 10**9, 4 * 10**9
    path.write_text("\n".join(map(json.dumps, records)))
    whole, part = (bar.bounding_box() for bar in view(path).locator(".bar").all())
    assert (part["x"] - whole["x"]) / whole["width"] == pytest.approx(0.25, abs=0.01)
    assert part["width"] / whole["width"] == pytest.approx(0.5, abs=0.01)


def test_search_finds_content_and_keeps_the_spans_above_it(page):
    page.keyboard.press("/")
    page.keyboard.type("NOTHING")
    assert (names(page, "runs"), names(page, "spans"), selected(page)) == (["helper"], ["helper", "search"], "search")
    page.keyboard.type(" like it")
    expect(page.locator("#trace")).to_contain_text("No run matches")
    page.keyboard.press("Escape")
    assert names(page, "runs") == ["helper", "booker"]


def test_keyboard(page):
    steps = [
        ("ArrowUp", "payments"),
        ("Home", "booker"),
        ("e", "lookup"),
        ("j", "retry"),
        ("ArrowLeft", "booker"),
        ("ArrowLeft", "booker"),
        ("End", "booker"),
        ("ArrowRight", "booker"),
        ("End", "charge"),
        ("[", "helper"),
        ("f", "charge"),
    ]
    for key, expected in steps:
        page.keyboard.press(key)
        assert (key, selected(page)) == (key, expected)
    assert names(page, "runs") == ["booker"]


def test_light_and_dark_follow_the_system_until_switched(page):
    def is_dark():
        return page.evaluate("getComputedStyle(document.body).backgroundColor") != "rgb(255, 255, 255)"

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.keyboard.press("t")
    assert not is_dark()


def test_the_theme_outlives_a_reload(page):
    for expected in ("dark", "light"):
        page.click("#theme")
        page.reload()
        assert page.evaluate("getComputedStyle(document.documentElement).colorScheme") == expected


def test_enter_on_a_fresh_page_goes_to_the_details(page):
    page.keyboard.press("Enter")
    expect(page.locator("#details")).to_be_focused()


def test_slash_reaches_the_search_from_a_dropdown(page):
    page.focus("#outcome")
    page.keyboard.type("/bank")
    assert (page.input_value("#search"), names(page, "runs")) == ("bank", ["booker"])


def test_users_text_stays_text(view, tmp_path):
    text = "</script><!--<script><img src=x onerror=alert(1)>$data"
    path = tmp_path / "<img src=x>"
    with recording(path, UNMASKED), suppress(ValueError), agent_span(text, {text: text}, tags=[text]):
        with llm_span(text, [{"role": text, "content": text}]):
            record_event(CustomEvent(name=text, data=text))
        raise ValueError(text)
    page = view(path)
    for row in page.locator("#spans .row").all():
        row.click()
        page.locator("summary").last.click()
        assert selected(page) == text
        assert page.locator("img").count() == 0
    page.click("#open-overview")
    page.get_by_title(f"List the runs with {text}").last.click()
    assert page.locator("#overview .filter").all_inner_texts() == [text]
    assert (page.locator("script").count(), page.locator("img").count()) == (2, 0)


def test_the_page_allows_no_script_but_its_own(browser, tmp_path):
    eventbus("view", VERSION_1, "-o", tmp_path / "page.html")
    with browser.new_page(offline=True) as page:
        page.set_content((tmp_path / "page.html").read_text("utf-8") + "<script>document.title = 'ran'</script>")
        assert page.title() == "version-1.jsonl · eventbus"


def test_every_kind_of_event_has_details_and_masked_content_says_so(view):
    page = view(VERSION_1)
    expect(page.locator("#details")).to_contain_text("Argumentsmasked")
    visited = []
    for run in page.locator("#runs .row").all():
        run.click()
        for _ in range(page.locator("#spans .row").count()):
            page.locator("#spans").press("Home" if _ == 0 else "j")
            visited.append(page.locator("#details").inner_text())
    assert len(visited) > 20
    assert not [text for text in visited if "undefined" in text or "[object" in text]
    assert any("never ended" in text for text in visited)


def test_long_text_is_cut_until_asked_and_long_numbers_are_exact(view, path):
    with recording(path, UNMASKED), tool_span("t", {"id": 2**63 - 1}) as tool:
        tool.set_result("x " * 5000 + "the end")
    page = view(path, "--masking", "unmasked")
    expect(page.locator("#details")).to_contain_text(str(2**63 - 1))
    expect(page.locator("#details")).not_to_contain_text("the end")
    page.get_by_role("button", name="Show all 10,007 characters").click()
    expect(page.locator("#details")).to_contain_text("the end")


def test_thousands_of_events_put_only_a_screenful_in_the_document(view, path):
    with recording(path, chunks="all"), span("big"):
        for number in range(2000):
            with span(f"part {number}"):
                pass
        with llm_span("talker", "go") as call:
            for _ in range(2000):
                call.add_chunk("x")
    page = view(path, "--masking", "masked")
    page.keyboard.press("End")
    assert selected(page) == "talker"
    expect(page.locator("#details")).to_contain_text("2,002 events")
    assert page.locator("*").count() < 1500
    search(page, "part 1234")
    assert names(page, "spans") == ["big", "part 1234"]
