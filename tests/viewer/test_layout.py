"""Small windows, scrolling and contrast."""

from contextlib import suppress

import pytest
from playwright.sync_api import expect

from eventbus import FeedbackEvent, agent_span, record_event, span, tool_span
from tests.recording.runs import ask, failing_run, recording
from tests.viewer.reading import selected

# The least contrast among some elements, each over the backgrounds of all that is around it, by WCAG's formula.
LEAST_CONTRAST = """elements => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (colours) => {
        for (const colour of colours) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map((value) => value / 255)
            .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    return Math.min(...elements.map((element) => {
        const behind = [];
        for (let one = element; one; one = one.parentElement) behind.unshift(getComputedStyle(one).backgroundColor);
        const ratio = luminance(behind) / luminance([...behind, getComputedStyle(element).color]);
        return Math.max(ratio, 1 / ratio);
    }));
}"""


@pytest.fixture
def busy(view, path):
    """Two runs with everything that a summary can hold."""
    with recording(path):
        for _ in range(2):
            with suppress(KeyError), agent_span("support", tags=[f"label:{number}" for number in range(12)]):
                for _ in range(10):
                    ask()
                failing_run()
                record_event(FeedbackEvent(name="helpful", score=0))
                raise KeyError
    return view(path, "--price", "gpt-4o=2,10")


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_chips_and_badges_have_a_contrast_of_4_5(busy, theme):
    busy.emulate_media(color_scheme=theme)
    busy.locator("#runs .row").last.hover()
    for selector in (".chip", ".kind", ".state", ".lead *", ".note", ".time"):
        assert busy.locator(selector).evaluate_all(LEAST_CONTRAST) >= 4.5, selector
    busy.select_option("#tag", "label:1")
    busy.click("#open-overview")
    assert busy.locator(".chip.filter, .share span, .tile *, .readout, header span").evaluate_all(LEAST_CONTRAST) >= 4.5


@pytest.mark.parametrize(("width", "height"), [(844, 390), (667, 375), (1400, 390), (900, 576), (360, 640)])
def test_a_small_window_has_room_for_the_spans_and_nothing_sticks_out(busy, width, height):
    busy.set_viewport_size({"width": width, "height": height})
    expect(busy.locator(".call-bars")).to_be_hidden()
    assert busy.locator("#spans").bounding_box()["height"] >= 200
    expect(busy.locator("#spans [aria-selected=true]")).to_be_in_viewport()
    expect(busy.locator("#details h2")).to_be_in_viewport()
    expect(busy.locator(".lead").last).to_be_in_viewport(ratio=1)
    busy.click("#open-overview")
    assert busy.locator("html, #overview").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


def test_enter_in_the_search_leaves_a_narrow_windows_list_for_the_match(page):
    page.set_viewport_size({"width": 420, "height": 800})
    page.click("#open-runs")
    page.fill("#search", "lookup")
    page.keyboard.press("Enter")
    expect(page.locator("#spans")).to_be_focused()
    assert selected(page) == "lookup"


@pytest.mark.parametrize("earlier_siblings", [2, 200])
def test_a_jump_to_an_error_shows_its_parent_and_what_follows(view, path, earlier_siblings):
    def pad(count):
        for _ in range(count):
            with span("other"):
                pass

    with recording(path), span("whole"):
        pad(100)
        with span("parent"):
            pad(earlier_siblings)
            with suppress(KeyError), tool_span("broken"):
                raise KeyError
            with span("following"):
                pass
        pad(100)
    page = view(path)
    page.keyboard.press("e")
    for name in ("parent", "broken", "following"):
        expect(page.locator("#spans .row", has_text=name)).to_be_in_viewport(ratio=1)
    page.locator("#spans .name", has_text="parent").click()
    assert selected(page) == "parent"
