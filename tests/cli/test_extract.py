import json
import stat

import pytest

from eventbus import MASKED, REDACTED, UNMASKED, FeedbackEvent, record_event, tool_span
from eventbus.recording import read_runs, replay
from tests.cli.commands import eventbus
from tests.recording.runs import SECRET, VERSION_1, failing_run, good_run, recording, traceparent_of

KEY = "sk-" + "a1B2" * 12


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def case(tmp_path):
    return tmp_path / "case.jsonl"


def records(text):
    return list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize("masking", [MASKED, REDACTED, UNMASKED], ids=["masked", "redacted", "unmasked"])
def test_it_writes_the_picked_run_whole_with_its_feedback(path, case, masking):
    with recording(path, masking):
        good_run()
        bad = failing_run()
        good_run()
        record_event(FeedbackEvent(name="helpful", score=0, traceparent=traceparent_of(bad)))
    code, out, err = eventbus("extract", path, "--outcome", "failed", "-o", case, "--masking", "unmasked")
    expected = [record for record in records(path.read_text()) if record["trace_id"] == bad]
    assert (code, out, err) == (0, "", f"eventbus: wrote 1 run ({len(expected)} events) to {case}\n")
    assert records(case.read_text()) == expected
    assert stat.S_IMODE(case.stat().st_mode) == 0o600


def test_a_released_recording_reads_the_same_afterwards(case):
    eventbus("extract", VERSION_1, "-o", case, "--masking", "unmasked")
    for command in (["show", "--masking", "unmasked"], ["stats", "--json"]):
        assert eventbus(*command, case) == eventbus(*command, VERSION_1)


def test_content_is_redacted_unless_asked_otherwise(path):
    with recording(path, UNMASKED), tool_span("login", {"note": f"{SECRET} is {KEY}"}):
        pass
    texts = [eventbus("extract", path, *more).out for more in ([], ["--masking=masked"], ["--masking=unmasked"])]
    assert [(SECRET in text, KEY in text) for text in texts] == [(True, False), (False, False), (True, True)]


def test_what_was_redacted_stays_as_it_is(path):
    with recording(path, REDACTED), tool_span("mail", {"to": "ada@example.com", "api_key": KEY, "note": f"key={KEY}"}):
        failing_run()
    assert records(eventbus("extract", path).out) == records(path.read_text())


def test_a_run_is_joined_from_several_files_and_an_event_in_two_is_written_once(path, case, tmp_path):
    with recording(path):
        good_run()
    lines = path.read_text().splitlines(keepends=True)
    (tmp_path / "a").write_text("".join(lines[:5]))
    (tmp_path / "b").write_text("".join(lines[3:]))
    eventbus("extract", tmp_path / "a", tmp_path / "b", "-o", case)
    assert records(case.read_text()) == records(path.read_text())


def test_totals_over_a_file_and_its_extract_count_each_event_once(path, case):
    with recording(path):
        failing_run()
        for _ in range(150):  # more events than are remembered in memory
            good_run()
    eventbus("extract", path, "--failures", "-o", case)
    for options in (["--json"], ["--by", "model"]):
        assert eventbus("stats", path, case, *options) == eventbus("stats", path, *options)
    assert replay([case, path]) == 14 + 150 * 7


def test_a_file_is_replaced_only_when_forced_and_may_be_the_input(path):
    with recording(path):
        good_run()
        failing_run()
    code, _, err = eventbus("extract", path, "--failures", "-o", path)
    assert (code, len(read_runs(path))) == (1, 2) and "--force" in err
    assert eventbus("extract", path, "--failures", "-o", path, "--force").code == 0
    assert [run.name for run in read_runs(path)] == ["booker"]


@pytest.mark.parametrize("picks", [["--failures"], ["--trace", "zz"], ["--tag", "tenant:none"]], ids=" ".join)
def test_picking_nothing_fails_and_leaves_the_output_alone(path, case, picks):
    with recording(path):
        good_run()
    assert eventbus("extract", path, *picks, "-o", case).code == 1 and not case.exists()
    case.write_text("earlier")
    assert eventbus("extract", path, *picks, "-o", case, "--force").code == 1 and case.read_text() == "earlier"


def test_a_name_that_promises_gzip_is_refused(tmp_path):
    code, _, err = eventbus("extract", VERSION_1, "-o", tmp_path / "case.gz")
    assert code == 2 and "plain text" in err
