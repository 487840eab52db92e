from contextlib import suppress

import pytest
from playwright.sync_api import expect

from eventbus import UNMASKED, ToolRequest, llm_span, span, tool_span
from tests.recording.runs import ask, recording
from tests.viewer.reading import marks, names, pick, search, selected
from tests.viewer.timing import retime


def test_hidden_spans_are_counted_and_escape_keeps_the_selection(page):
    page.fill("#search", "lookup")
    expect(page.locator("#hidden")).to_contain_text("hides 4 of 6 spans")
    pick(page, "lookup")
    page.keyboard.press("Escape")
    assert (selected(page), len(names(page, "spans"))) == ("lookup", 6)
    expect(page.locator("#hidden")).to_be_hidden()


def test_the_selection_outlives_a_search_that_finds_nothing_and_a_filter(page):
    pick(page, "payments")
    page.fill("#search", "no such thing")
    for key in ("Escape", "f", "f"):
        page.keyboard.press(key)
        assert selected(page) == "payments"


def test_folded_spans_are_counted(page):
    page.locator("#spans .fold").first.click()
    expect(page.locator("#spans .row")).to_contain_text("5 folded")


@pytest.mark.parametrize(
    "fold", [lambda page: page.click("#spans .fold"), lambda page: page.press("#spans", "ArrowLeft")]
)
def test_a_span_folds_during_a_search_and_only_for_that_search(page, fold):
    page.fill("#search", "lookup")
    pick(page, "booker")
    fold(page)
    assert names(page, "spans") == ["booker"]
    page.keyboard.press("Escape")
    assert len(names(page, "spans")) == 6


def test_an_earlier_fold_hides_no_match(page):
    page.click("#spans .fold")
    page.fill("#search", "lookup")
    assert names(page, "spans") == ["booker", "lookup"]


@pytest.mark.parametrize("word", ["failed", "error"])
def test_a_span_whose_error_was_handled_is_found(view, path, word):
    with recording(path), span("job"):
        with span("fine"):
            pass
        with suppress(StopIteration), tool_span("lookup"):
            raise StopIteration
    page = view(path)
    page.fill("#search", word)
    assert (names(page, "spans"), selected(page)) == (["job", "lookup"], "lookup")


@pytest.mark.parametrize("key", ["Enter", "ArrowDown"])
def test_a_key_during_a_long_search_moves_to_a_result_and_does_not_wait_for_the_rest(view, path, key):
    with recording(path):
        for number in range(40):
            with span("job"):
                for name in ["part"] * 10 + [f"needle {number}"] * (number % 10 == 9):
                    with span(name):
                        pass
    page = view(path)
    # With a clock that races, every slice is as short as it may be.
    page.evaluate("() => { let now = 0; performance.now = () => (now += 100); }")
    type_and_look = """key => new Promise((resolve) => {
        const [box, details] = ["search", "details"].map((id) => document.getElementById(id));
        box.value = "needle";
        box.dispatchEvent(new Event("input"));
        box.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
        const look = () => resolve([document.body.ariaBusy, details.querySelector("h2").textContent]);
        new MutationObserver(look).observe(details, { childList: true });
    })"""
    assert page.evaluate(type_and_look, key) == ["true", "needle 9"]
    expect(page.locator("#run-count")).to_have_text("4 of 40 runs")
    assert (selected(page), page.evaluate("document.activeElement.id")) == ("needle 9", "spans")


def test_a_number_is_found_in_errors_and_content_but_not_in_ids_times_or_counts(view, path):
    with recording(path, UNMASKED):
        with suppress(OSError), span("error"):
            raise OSError("HTTP 429")
        with tool_span("content", {"order_id": "A-4290"}):
            pass
        with tool_span("id", ToolRequest("id", {}, "call_Xy429AbCdEfGhIjKlMnOpQrS")) as call:
            pass
        with span("figures"):
            ask(usage=(429, 1000))
    path.write_text(path.read_text().replace(call.span.trace_id, trace_id := "a429" + "b" * 28))
    retime(path, {"error": (0, 1), "content": (2, 1), "id": (4, 1), "figures": (6.429, 0.429)})
    page = view(path, "--price", "gpt-4o=10,0")
    for text, runs in (("429", ["error", "content"]), ("429 ms", ["figures"]), ("a429", []), (trace_id[:8], ["id"])):
        search(page, text)
        assert names(page, "runs") == runs


@pytest.mark.parametrize("go", [lambda page: page.click("#cause"), lambda page: page.click("#run-summary .state")])
def test_the_root_cause_is_reached_during_a_search(page, go):
    page.fill("#search", "lookup")
    go(page)
    assert selected(page) == "charge"
    assert names(page, "spans") == ["booker", "lookup", "payments", "charge"]


def test_the_next_error_is_reached_during_a_search(page):
    page.fill("#search", "lookup")
    page.keyboard.press("Enter")
    page.keyboard.press("e")
    assert selected(page) == "payments"


@pytest.mark.parametrize(
    ("text", "runs", "where"),
    [
        ("failed", ["booker"], "runs"),
        ("root cause", ["booker"], "spans"),
        ("$0.003", ["helper", "booker"], "spans"),
        ("1,100 tokens", ["helper", "booker"], "spans"),
        ("1,000", ["helper", "booker"], "details"),
        ("query", ["helper"], "details"),
        ('"query": "the launch', ["helper"], "details"),
        ("in failing_run", ["booker"], "details"),
        ("raise TimeoutError(", ["booker"], "details"),
        ("ExceptionRaisedEvent", ["booker"], "details"),
    ],
)
def test_what_is_shown_is_found_and_marked(page, text, runs, where):
    page.fill("#search", text)
    assert names(page, "runs") == runs
    assert text in marks(page, where)


@pytest.mark.parametrize("text", ["refused", "owns_span", ".*"])
def test_keys_that_every_event_has_are_no_match_and_nor_is_a_pattern(page, text):
    page.fill("#search", text)
    assert names(page, "runs") == []


@pytest.mark.parametrize(
    "messages", [["word " * 3000 + "needle"], ["hay"] * 300 + ["needle"]], ids=["in a long text", "in a long chat"]
)
def test_a_far_match_is_brought_into_view(view, path, messages):
    with recording(path, UNMASKED), llm_span("m", [{"role": "user", "content": text} for text in messages]):
        pass
    page = view(path)
    page.fill("#search", "NEEDLE")
    expect(page.locator("#details mark")).to_be_in_viewport()


def test_text_that_json_escapes_is_found(view, path):
    with recording(path, UNMASKED), tool_span("t", {"path": 'C:\\say "hi"'}):
        pass
    page = view(path)
    page.fill("#search", 'C:\\say "hi"')
    assert marks(page, "details") == ['C:\\\\say \\"hi\\"']


def test_a_long_search_finishes_and_a_shorter_one_widens_it_again(view, path):
    with recording(path):
        for number in range(250):
            with span(f"job-{number}x"):
                pass
    page = view(path)
    for text, count in (("job-249x", "1"), ("job-24", "11"), ("job-249", "1")):
        page.fill("#search", text)
        expect(page.locator("#run-count")).to_have_text(f"{count} of 250 runs")
