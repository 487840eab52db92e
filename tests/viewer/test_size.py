import random
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from eventbus import UNMASKED, ChargeEvent, llm_span, record_event, span, tool_span
from tests.cli.commands import eventbus
from tests.recording.runs import good_run, recording
from tests.viewer.reading import names
from tests.viewer.timing import retime


def size_of(path, *options):
    return len(eventbus("view", path, "-o", "-", "--masking", "unmasked", *options).out.encode())


def bulky_run(name, size=2000, cost=0, fails=False):
    with suppress(KeyError), tool_span(name, {"text": random.Random(name).randbytes(size // 2).hex()}):
        record_event(ChargeEvent(name="fee", cost=cost))
        if fails:
            raise KeyError


def test_chunks_and_a_repeated_history_add_little(path, tmp_path):
    chat = [{"role": "user", "content": f"{number} " * 1000} for number in range(50)]
    with recording(tmp_path / "once", UNMASKED), span("chat"), llm_span("m", chat):
        pass
    with recording(path, UNMASKED), span("chat"):
        for turn in range(50):
            with llm_span("m", chat[: turn + 1]) as call:
                for _ in range(100):
                    call.add_chunk("x")
    assert size_of(path) - size_of(tmp_path / "once") < path.stat().st_size / 100


def test_past_the_size_it_keeps_the_runs_that_matter_and_says_what_it_left_out(view, path, tmp_path):
    with recording(path, UNMASKED):
        for number in range(200):
            bulky_run(f"run{number}", cost=5 if number == 70 else 1, fails=number % 10 == 3)
    retime(path, {f"run{number}": (number * 100, 60 if number == 150 else 1) for number in range(200)})
    page = view(path, "--masking", "unmasked", "--max-size", "0.2")
    assert 190_000 < (tmp_path / "page.html").stat().st_size <= 200_000
    kept = int(page.locator("#run-count").text_content().split()[0])
    expect(page.locator("#left-out")).to_contain_text(f"{200 - kept} of 200 runs did not fit in 0.2 MB")
    expect(page.locator("#left-out")).to_contain_text(
        f"none had a failure; the slowest took 1 s; the costliest cost $1.00, and all together ${200 - kept}.00"
    )
    expect(page.locator("#outcome")).to_contain_text("failed (20)")
    for order, first in (("slowest", "run150"), ("costliest", "run70")):
        page.select_option("#sort", order)
        assert names(page, "runs")[0] == first
    err = eventbus("view", path, "-o", tmp_path / "page.html", "--masking", "unmasked", "--max-size", "0.2").err
    assert f"warning: {200 - kept} of 200 runs did not fit" in err and f"wrote {kept} runs" in err


def test_many_failures_do_not_crowd_out_the_costliest(view, path):
    with recording(path, UNMASKED):
        bulky_run("dear", cost=5)
        for number in range(100):
            bulky_run(f"run{number}", fails=True)
    page = view(path, "--masking", "unmasked", "--max-size", "0.15")
    page.select_option("#sort", "costliest")
    assert names(page, "runs")[0] == "dear"
    expect(page.locator("#left-out")).not_to_contain_text("none had a failure")


def test_a_huge_run_gives_way_to_others_but_is_shown_alone(view, path, tmp_path):
    with recording(path, UNMASKED):
        bulky_run("huge", 300_000, fails=True)
    assert names(view(path, "--masking", "unmasked", "--max-size", "0.2"), "runs") == ["huge"]
    with recording(path, UNMASKED):
        good_run()
    page = view(path, "--masking", "unmasked", "--max-size", "0.2")
    assert names(page, "runs") == ["helper"] and (tmp_path / "page.html").stat().st_size < 100_000
    expect(page.locator("#left-out")).to_contain_text("1 had a failure")


@pytest.mark.parametrize("size", ["0", "big", "nan", "inf"])
def test_a_bad_size_is_named(path, size):
    code, _, err = eventbus("view", path, "--max-size", size)
    assert code == 2 and f"megabytes, 0.1 or more, not {size!r}" in err
