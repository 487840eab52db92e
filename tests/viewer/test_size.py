import random
import re
from contextlib import suppress

import pytest
from playwright.sync_api import expect

from eventbus import UNMASKED, ChargeEvent, llm_span, record_event, span, tool_span
from tests.cli.commands import eventbus, peak_memory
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
    chat = [{"role": "user", "content": f"{number} " * 200} for number in range(200)]
    with recording(tmp_path / "once", UNMASKED), span("chat"), llm_span("m", chat):
        pass
    with recording(path, UNMASKED, chunks="all"), span("chat"):
        for turn in range(150, 200):
            with llm_span("m", chat[: turn + 1]) as call:
                for _ in range(30):
                    call.add_chunk("x")
    assert size_of(path) - size_of(tmp_path / "once") < 50 * 800


def test_memory_follows_the_page_and_not_the_file(path, tmp_path):
    peaks, command = [], ("view", path, "-o", tmp_path / "page.html", "--masking", "unmasked", "--max-size", "0.4")
    for count in (30, 120):
        path.unlink(missing_ok=True)
        with recording(path, UNMASKED):
            for number in range(count):
                bulky_run(f"run{number}", 50_000)
        assert "did not fit" in eventbus(*command).err
        peaks.append(peak_memory(*command))
    assert peaks[1] < peaks[0] + 1_000_000  # the file has grown by 9 MB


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
    since, trace_id = re.search(r"--since '(.+)' for the newest or --trace (\w+)", err).groups()
    for option, value, count in (("--since", since, kept), ("--trace", trace_id, 1)):
        assert f"wrote {count} run" in eventbus("view", path, "-o", tmp_path / "some.html", option, value).err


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
