import gzip
import json
import os
import pty
import re
import subprocess
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus import UNMASKED
from eventbus.recording import read_runs
from tests.cli.commands import eventbus, start
from tests.recording.runs import VERSION_1, failing_run, good_run, recording

READERS = ["show", "stats", "view", "extract"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("command", ["demo", "diff", *READERS])
def test_help(command):
    assert re.search(rf"^ +{command} +\w", eventbus("--help").out, re.MULTILINE)
    code, out, _ = eventbus(command, "--help")
    assert code == 0 and out.startswith(f"usage: eventbus {command}")


def test_version():
    code, out, _ = eventbus("--version")
    assert code == 0 and re.fullmatch(r"eventbus \d+\.\d+\S*\n", out)


@pytest.mark.parametrize("arguments", [[], ["nonsense"], ["show"], ["stats", "x", "--price", "m=cheap,1"]])
def test_a_usage_error_exits_with_2(arguments):
    code, out, err = eventbus(*arguments)
    assert (code, out) == (2, "") and "usage: eventbus" in err


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize(
    ("name", "cause"),
    [("missing", "No such file"), (".", "Is a directory"), ("empty", "no events"), ("newer", "version 3 is newer")],
)
def test_a_bad_file_is_one_line_and_exits_with_1(command, name, cause, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "newer").write_text('{"format_version": 3}')
    code, out, err = eventbus(command, name)
    assert (code, out) == (1, "")
    assert re.fullmatch(f"eventbus: error: {re.escape(name)}.*{cause}.*\n", err)
    assert not (tmp_path / "trace.html").exists()


def test_a_skipped_line_and_an_empty_file_among_others_are_warnings(tmp_path):
    (tmp_path / "a.jsonl").write_text("junk\n" + VERSION_1.read_text())
    (tmp_path / "b\x1b.jsonl").touch()
    code, out, err = eventbus("stats", "*.jsonl", "a.jsonl")
    assert (code, out) == (0, eventbus("stats", VERSION_1).out)
    skipped, empty = err.splitlines()
    assert skipped == "eventbus: warning: a.jsonl: skipped line 1: it is not JSON"
    assert empty.startswith("eventbus: warning: b\\x1b.jsonl holds no events")


def test_standard_input_and_a_console_that_is_not_utf_8():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    process = start("show", "-v", "-", stdin=subprocess.PIPE, env=environment)
    out, err = process.communicate(gzip.compress(VERSION_1.read_bytes()))
    assert (process.returncode, err) == (0, b"")
    assert b"`- x tool charge" in out and rb"\xbfD\xf3nde" in out


@pytest.mark.parametrize("arguments", [["show"], ["show", "--follow"], ["stats"], ["view", "-o", "-"]], ids=" ".join)
def test_a_closed_pipe_ends_it_quietly(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    process = start(*arguments, VERSION_1, stdout=writing)
    os.close(writing)
    assert (process.communicate()[1], process.returncode) == (b"", 141)


def test_standard_output_that_takes_only_text_as_in_a_notebook():
    code, out, err = eventbus("view", VERSION_1, "-o", "-")
    assert (code, err) == (0, "") and out.rstrip().endswith("</html>")


def test_a_terminal_gets_progress_and_colour():
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with start("show", "-", stdin=subprocess.PIPE, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        os.set_blocking(ours, False)
        shown = b""
        while b"root cause:" not in shown:
            if b"reading: " in shown:
                process.stdin.close()
            else:
                process.stdin.write(VERSION_1.read_bytes())
            time.sleep(0.05)
            try:
                shown += os.read(ours, 1 << 16)
            except BlockingIOError:
                continue
    os.close(ours)
    assert re.search(rb"reading: [\d.]+ MB\r +\r\x1b\[1mtrace", shown)


def test_a_policy_that_hides_every_key_still_gives_a_readable_file(tmp_path):
    keys = {key for line in VERSION_1.read_text().splitlines() for key in json.loads(line)}
    with recording(tmp_path / "run", UNMASKED.derive(hide=keys)):
        good_run()
        failing_run()
    for command in READERS:
        code, _, err = eventbus(command, "run")
        assert code == 0 and "warning" not in err


JSON = st.recursive(
    st.sampled_from([None, True, 0, -1, 10**400, 1.5, float("nan"), "", "x", "\ud800", "** MASKED **"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "message", "file"]), inner),
    max_leaves=3,
)


@settings(max_examples=40)
@given(st.data())
def test_wrong_values_in_a_file_crash_no_command(tmp_path, data):
    records = [json.loads(line) for line in VERSION_1.read_text().splitlines()]
    wrong, pick = data.draw(JSON), data.draw(st.randoms(use_true_random=True))
    for record in records[1:]:
        record[pick.choice(sorted(record.keys() - {"format_version"}))] = wrong
    (tmp_path / "run").write_text("\n".join(map(json.dumps, records)))
    for arguments in (["show", "-v"], ["stats"], ["view"], ["stats", "--by", "day,tool", "--failures", "--csv"]):
        code, _, err = eventbus(*arguments, "run")
        assert code == 0, err
    for run in read_runs("run"):
        assert all("cost" in part.to_dict() for part in (run, *run.spans))
        picked = ["--trace", run.trace_id or "none"] * 2
        assert eventbus("diff", "run", *picked).code in (0, 1)
