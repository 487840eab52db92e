"""A run's calls as stacked bars, and the marks of inferred and replayed spans."""

import json
import re

import pytest
from playwright.sync_api import expect

from eventbus import LlmCompletion, Message, TokenUsage, ToolRequest, llm_span
from tests.cli.commands import eventbus
from tests.recording.runs import recording
from tests.viewer.reading import pick, section, selected


def tool_loop(path, calls=6, tool="read"):
    """The second result is large, and the system prompt changes in the fifth call."""
    history, sent = [{"role": "user", "content": "Go."}], 0
    with recording(path):
        for step in range(1, calls + 1):
            messages = [{"role": "system", "content": "Rule. " * 1000 + "More." * (step >= 5)}, *history]
            cached, sent = sent * (step != 5), sum(len(str(one)) for one in messages) // 4
            reply = Message("", "assistant", [ToolRequest(tool, {"step": step}, f"call{step}")])
            with llm_span("gpt-4o", {"messages": messages, "tools": [{"name": tool}]}) as call:
                call.set_result(LlmCompletion(reply, TokenUsage(sent, 10, cached)))
            result = "text " * (4000 if step == 2 else 10)
            history += [reply, {"role": "tool", "tool_call_id": f"call{step}", "content": result}]


def test_the_bars_have_the_figures_of_explain_and_lead_to_their_calls(view, path):
    tool_loop(path)
    page, report = view(path), json.loads(eventbus("explain", path, "--json").out)
    assert page.locator(".legend .name").all_inner_texts()[:-2] == [row["part"] for row in report["parts"]]
    heights = [bar.bounding_box()["height"] for bar in page.locator(".call-bar i").all()]
    assert len(heights) == 6 and heights[2] > 3 * heights[1]
    (lost,) = page.locator(".call-bar.lost").all()
    missed = f"{report['cache_losses'][0]['tokens']:,} tokens missed the cache"
    assert lost.get_attribute("aria-label").startswith(f"Call 5: the system prompt changed, so {missed}")
    lost.click()
    expect(section(page, "Tokens by part, estimated")).to_contain_text(missed)
    page.locator(".call-bar").last.click()
    expect(section(page, "Tokens by part, estimated")).to_contain_text("cached)")


@pytest.mark.parametrize("size", [(1300, 700), (420, 700), (420, 500)])
def test_the_bars_work_by_keyboard_in_any_window(view, path, size):
    tool_loop(path)
    page = view(path)
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    page.reload()
    for key, number in (("b", 1), ("ArrowRight", 2), ("End", 6), ("ArrowLeft", 5)):
        page.keyboard.press(key)
        expect(page.locator(".call-bar").nth(number - 1)).to_be_focused()
        expect(page.locator("#parts .readout")).to_contain_text(f"Call {number}:")
    expect(page.locator(".call-bar").last).to_be_in_viewport(ratio=1)
    assert selected(page) == "gpt-4o" and page.evaluate("document.documentElement.scrollWidth") == size[0]
    page.keyboard.press("ArrowDown")
    expect(page.locator("#spans")).to_be_focused()


def test_a_run_with_more_calls_than_fit_is_shown_in_stretches(view, path):
    tool_loop(path, 210)
    page = view(path)
    page.set_viewport_size({"width": 420, "height": 700})
    page.get_by_role("button", name="Later").click()
    expect(page.locator(".call-bar").last).to_have_attribute("aria-label", re.compile("^Call 210:"))
    page.get_by_role("button", name="Earlier").click()
    expect(page.locator(".call-bar").first).to_have_attribute("aria-label", re.compile("^Call 1:"))


def test_a_tools_name_stays_text_and_a_single_call_has_no_picture(view, path):
    tool_loop(path, tool=(name := "<b>x</b>); color: red"))
    assert view(path).locator(".legend .name").first.inner_text() == f"tool:{name}"
    path.unlink()
    tool_loop(path, 1)
    expect(view(path).locator("#parts")).to_be_hidden()


def test_inferred_tools_and_replayed_calls_are_marked(view, path):
    tool_loop(path, 2)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text(
        "\n".join(json.dumps(one | {"replayed": True} if at < 2 else one) for at, one in enumerate(records))
    )
    page = view(path)
    assert page.locator("#spans .origin").all_inner_texts() == ["replayed", "inferred"]
    pick(page, "read")
    expect(page.locator("#details")).to_contain_text("Inferred: a reply asked for this tool")
