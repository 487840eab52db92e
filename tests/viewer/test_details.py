"""One span's values, its spend and its bar."""

import json
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from eventbus import (
    UNMASKED,
    ChargeEvent,
    LlmCompletion,
    LlmModel,
    TokenUsage,
    ToolRequest,
    agent_span,
    llm_span,
    model_span,
    record_event,
    span,
    tool_span,
)
from tests.recording.runs import ask, recording
from tests.viewer.reading import names, pick, section, selected
from tests.viewer.timing import retime

VALUES = [[], {}, 0, False, None, 1, True, [[]], [None], {"type": "text", "text": "a", "id": 7}, {"__proto__": [2**70]}]


def test_any_result_is_shown_whole(view, path):
    with recording(path, UNMASKED), span("all"):
        for number, value in enumerate([*VALUES, ""]):
            with tool_span(f"t{number}") as tool:
                tool.set_result(value)
    page = view(path, "--masking", "unmasked")
    for number, value in enumerate(VALUES):
        pick(page, f"t{number}")
        assert section(page, "Result").locator(".text").inner_text() == json.dumps(value, indent=2)
    page.keyboard.press("End")
    expect(section(page, "Result")).to_contain_text("empty text")


@pytest.mark.parametrize(("role", "kind"), [("user", "text"), ("assistant", "output_text"), ("tool", "text")])
def test_a_text_part_is_shown_as_text_and_keeps_its_other_keys(view, path, role, kind):
    parts = [{"type": kind, "text": 'say\n"hi"', "annotations": []}, {"type": kind, "text": "cited", "citations": [7]}]
    with recording(path, UNMASKED), llm_span("m", [{"role": role, "content": parts}]):
        pass
    texts = section(view(path), "Prompt").locator(".text").all_inner_texts()
    assert texts == ['say\n"hi"', "cited", json.dumps({"citations": [7]}, indent=2)]


def test_a_failed_tool_has_no_result(page):
    assert section(page, "Result").count() == 0


@pytest.mark.parametrize("button", ["Show all", "Show more"])
def test_after_showing_more_by_keyboard_page_down_scrolls_the_text(view, path, button):
    chat = [{"role": "user", "content": text} for text in ["line\n" * 2000, *["hi"] * 200]]
    with recording(path, UNMASKED), span("whole"):
        with llm_span("long", chat):
            pass
        ask()
    page = view(path)
    pick(page, "long")
    page.get_by_role("button", name=button).press("Enter")
    before = page.evaluate("details.scrollTop")
    page.keyboard.press("PageDown")
    expect(page.locator("#details")).not_to_have_js_property("scrollTop", before)
    assert selected(page) == "long" and page.evaluate("details.scrollTop") > before


def test_a_bar_is_as_long_as_its_label_says_and_stays_in_its_parent(view, path):
    with recording(path), span("whole"), span("part"):
        pass
    retime(path, {"whole": (0, 0.008), "part": (0.003, 0.004)})
    path.write_text(path.read_text().replace(": 8000000,", ": 1000000,").replace(": 4000000,", ": 338000,"))
    page = view(path)
    assert page.locator("#spans .end:not(.cost)").all_inner_texts() == ["1 ms", "338 µs"]
    whole, part = (bar.bounding_box() for bar in page.locator(".bar").all())
    assert part["width"] / whole["width"] == pytest.approx(0.338, abs=0.01)
    assert part["x"] + part["width"] <= whole["x"] + whole["width"] + 1
    assert "ms" not in page.locator("#axis").inner_text()


def record_spend(path):
    reply = LlmCompletion(
        "yes",
        TokenUsage(1000, 100, details={"web_searches": 2}),
        service_tier="flex",
        reported_cost="0.25",
        reasoning="let me think",
        hosted_tool_calls=[ToolRequest("web_search", {"query": "returns"})],
    )
    with recording(path, UNMASKED), agent_span("spender"):
        with model_span("embeddings", "embedder", ["a parcel"]) as call:
            call.set_result([[0.5] * 8], token_usage=TokenUsage(10**6))
        with llm_span("thinker", "well?") as call:
            call.set_result(reply)
        with tool_span("search"):
            record_event(ChargeEvent(name="search API", cost="0.05"))


@pytest.mark.parametrize("masking", ["redacted", "masked"])
def test_spans_show_their_cost_and_what_was_billed(view, path, masking):
    record_spend(path)
    page = view(path, "--price", "embedder=0.1,0", "--masking", masking)
    assert page.locator("#spans .kind").all_inner_texts() == ["agent", "embeddings", "llm", "tool", "charge"]
    assert page.locator("#spans .cost").all_inner_texts() == ["$0.40", "$0.10", "$0.25", "$0.05", "$0.05"]
    pick(page, "embedder")
    expect(section(page, "Usage")).to_contain_text("Input tokens1,000,000")
    pick(page, "thinker")
    for text in ("web_searches2", "Service tierflex", "Provider's figure$0.25"):
        expect(section(page, "Usage")).to_contain_text(text)
    assert ("let me think" in page.content()) == (masking == "redacted")


def test_reasoning_hosted_calls_and_vectors_are_shown(view, path):
    record_spend(path)
    page = view(path)
    pick(page, "thinker")
    expect(section(page, "Reasoning")).to_contain_text("let me think")
    expect(section(page, "Hosted tool calls")).to_contain_text('web_search{ "query": "returns" }')
    pick(page, "embedder")
    expect(section(page, "Input")).to_contain_text("a parcel")
    expect(section(page, "Output")).to_contain_text('"dimensions": 8')


def test_a_cost_that_lacks_something_says_so(view, path):
    with recording(path), agent_span("spender"):
        ask("unheard-of")
        with llm_span(LlmModel("gpt-4o", "openai"), "hi") as call:
            call.set_result(LlmCompletion("hi", TokenUsage(10**6, 0, details={"unheard_of_units": 3})))
    page = view(path)
    assert page.locator("#spans .cost").all_inner_texts() == ["≥ $2.50", "$ ?", "≥ $2.50"]
    expect(page.locator("#run-summary")).to_contain_text("at least $2.50 (1 call partly priced)")
    pick(page, "gpt-4o")
    expect(section(page, "Usage")).to_contain_text("Partly priced")


@pytest.mark.parametrize(("masking", "shown"), [("unmasked", "sk-abcdefgh"), ("redacted", "masked")])
@pytest.mark.parametrize("block", [lambda: tool_span("t"), lambda: llm_span("m", "hi")], ids=["tool", "llm"])
def test_chunks_are_kept_as_one_text_and_only_where_the_policy_reveals_them(view, path, block, masking, shown):
    with recording(path, UNMASKED, chunks="all"), suppress(KeyError), block() as work:
        for piece in ("sk-", "abcd", "efgh"):
            work.add_chunk(piece)
        raise KeyError
    page = view(path, "--masking", masking)
    expect(page.locator("#details")).to_contain_text("3 × ")
    page.locator("summary", has_text="3 × ").click()
    expect(page.locator("#details details[open]")).to_contain_text(shown)


def test_at_420_pixels_names_and_bars_are_readable(view, path):
    with (
        recording(path),
        agent_span("customer_support_agent"),
        span("a"),
        span("b"),
        tool_span("look_up_order_by_number"),
    ):
        pass
    page = view(path)
    page.set_viewport_size({"width": 420, "height": 800})
    expect(page.locator("#runs")).to_be_hidden()
    assert page.locator("#spans .track").first.bounding_box()["width"] > 200
    assert page.evaluate("[...spans.querySelectorAll('.name')].every(name => name.scrollWidth <= name.clientWidth)")
    assert page.evaluate("document.documentElement.scrollWidth") == 420
    page.get_by_role("button", name="1 run").click()
    pick(page, "customer_support_agent", "runs")
    pick(page, "look_up_order_by_number")
    assert (len(names(page, "spans")), selected(page)) == (4, "look_up_order_by_number")
