import gc
import json
import os
import signal
import stat
import subprocess
import sys
import tracemalloc
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus import (
    UNMASKED,
    ExceptionRaisedEvent,
    LlmCompletion,
    LlmModel,
    ProgressEvent,
    TextEvent,
    ThreadPoolExecutor,
    TokenUsage,
    agent_span,
    bind,
    llm_span,
    record_event,
    register_event_listeners,
    span,
)
from eventbus.recording import Recorder, read_events
from tests.events.samples import CATALOGUE, sample
from tests.recording.runs import SECRET, failing_run, good_run, recording
from tests.support import run_program

PRELUDE = """
import os, sys
from eventbus import *
from eventbus.recording import Recorder
recorder = Recorder(sys.argv[1], UNMASKED)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def start_python(code, *arguments):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code, *map(str, arguments)], stdout=subprocess.PIPE)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_line_is_the_masked_tracing_dict_with_a_version_and_is_written_at_once(path):
    heard = []
    with recording(path), register_event_listeners([heard.append]):
        good_run()
        assert lines(path) == [{"format_version": 1, **event.to_tracing_info()} for event in heard]
    assert len(heard) == 7
    assert SECRET not in path.read_text()


def compact(event):
    return json.dumps({"format_version": 1, **event.to_tracing_info()}, separators=(",", ":"))


def test_each_class_is_written_as_its_tracing_dict_byte_for_byte(path):
    full = [sample(cls, SECRET) for cls in CATALOGUE]
    with Recorder(path) as recorder:
        for event in full:
            recorder(event)
    assert path.read_text().splitlines() == list(map(compact, full))


NAMES = st.text(st.characters(exclude_categories=()), max_size=6) | st.sampled_from(['"', "\\ud", "\ud800", "x" * 5000])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(NAMES, NAMES, st.lists(NAMES, max_size=2), st.dictionaries(NAMES, NAMES, max_size=2), st.integers(0, 2**200))
def test_any_names_and_counts_are_written_as_the_tracing_dict_has_them(
    tmp_path_factory, name, other, tags, keys, count
):
    path, heard = tmp_path_factory.mktemp("any") / "run.jsonl", []
    with recording(path), register_event_listeners([heard.append]), agent_span(name, tags=tags, metadata=keys):
        with llm_span(LlmModel(other, name), SECRET) as call:
            call.add_chunk(SECRET)
            call.set_result(LlmCompletion(SECRET, TokenUsage(count, 1), other, reasoning=SECRET))
        with span(other, tags=["child"], metadata={"ana@example.com": SECRET}):
            record_event(TextEvent(name=other, text=SECRET, timestamp=count))
    assert path.read_text().splitlines() == list(map(compact, heard))


def test_content_is_kept_on_request_and_the_file_stays_ascii(path):
    with recording(path, UNMASKED):
        record_event(TextEvent(text="é\u2028\n😀"))
    assert path.read_bytes().isascii()
    assert [event.text for event in read_events(path)] == ["é\u2028\n😀"]


@pytest.mark.parametrize("existing_mode", [None, 0o666])
def test_only_the_owner_can_read_the_file(path, existing_mode):
    if existing_mode:
        path.touch()
        path.chmod(existing_mode)
    Recorder(path).close()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_killed_process_loses_nothing(path):
    code = """
with register_event_listeners([recorder]):
    for number in range(100):
        record_event(TextEvent(text=str(number)))
    os.kill(os.getpid(), 9)
"""
    with start_python(code, path) as process:
        assert process.wait() == -signal.SIGKILL
    assert [event.text for event in read_events(path)] == [str(number) for number in range(100)]


def test_threads_of_several_processes_share_a_file(path):
    code = """
def write(thread):
    for number in range(50):
        record_event(TextEvent(name=f"{os.getpid()} {thread}", text=str(number).ljust(20_000)))
child = os.fork()
with register_event_listeners([recorder]), ThreadPoolExecutor(3) as pool:
    list(pool.map(write, range(3)))
if child:
    os.waitpid(child, 0)
"""
    for process in [start_python(code, path) for _ in range(2)]:
        process.communicate()
    by_writer = {}
    for line in lines(path):
        by_writer.setdefault(line["name"], []).append(int(line["text"]))
    assert list(by_writer.values()) == [list(range(50))] * 12


def test_a_torn_last_line_is_ended_before_the_next_record(path):
    path.write_text('{"format_version":1,"event_ty')
    with recording(path):
        record_event(ProgressEvent(title="whole"))
    assert json.loads(path.read_text().splitlines()[1])["title"] == "whole"


def test_a_line_that_another_writer_tears_meanwhile_costs_no_record(path, caplog):
    with recording(path):
        record_event(ProgressEvent(title="before"))
        with path.open("a") as other:
            other.write('{"format_version":1,"text":"cut he')
        record_event(ProgressEvent(title="after"))
    assert [event.title for event in read_events(path)] == ["before", "after"]
    assert "line 2" in caplog.text


def test_a_full_disk_is_counted_and_recording_resumes_when_there_is_room(path):
    code = """
import resource
losses = []
events_dropped.connect(lambda listener, count, reason: losses.append(count), weak=False)
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
with register_event_listeners([recorder], raise_errors=True):
    record_event(TextEvent(text="first"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]) + 40, most))
    record_event(TextEvent(text="torn"))
    record_event(TextEvent(text="lost"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    record_event(TextEvent(text="last"))
print(recorder.dropped, losses)
"""
    assert start_python(code, path).communicate()[0] == b"2 [1, 1]\n"
    first, torn, last = path.read_text().splitlines()
    assert (json.loads(first)["text"], len(torn), json.loads(last)["text"]) == ("first", 40, "last")


@pytest.mark.parametrize("last_step", ["recorder(TextEvent(text='after'))", "recorder.close()", "del recorder"])
@pytest.mark.parametrize("opening", ['f"{sys.argv[1]}.{number}", "w"', "sys.argv[1]"], ids=["others", "the recording"])
def test_a_program_that_closes_every_descriptor_keeps_its_files_and_loses_no_event(path, opening, last_step):
    code = f"""
recorder(TextEvent(text="before"))
os.closerange(3, 200)
files = [open({opening}) for number in range(5)]
{last_step}
for file in files:
    file.write("mine") if file.writable() else file.read()
    file.close()
"""
    with start_python(code, path) as process:
        assert process.wait() == 0
    assert [line["text"] for line in lines(path)] == ["before", "after"][: 1 + ("after" in last_step)]
    assert {other.read_text() for other in path.parent.glob("run.jsonl.*")} <= {"mine"}


def test_a_recorder_whose_pipe_was_closed_under_it_counts_the_loss(path):
    code = """
recorder = Recorder(f"/dev/fd/{os.pipe()[1]}")
os.closerange(3, 200)
files = [open(sys.argv[1], "a") for _ in range(9)]
recorder(TextEvent(text="lost"))
print(recorder.dropped)
"""
    assert (start_python(code, path).communicate()[0], path.read_text()) == (b"1\n", "")


def test_a_closed_recorder_counts_what_it_misses(path, drops):
    with recording(path) as recorder:
        recorder.close()
        record_event(TextEvent(text="late"))
    assert (recorder.dropped, drops, path.read_text()) == (1, [(1, "the recorder is closed")], "")


def test_closing_while_threads_write_accounts_for_every_event(path):
    with recording(path) as recorder, ThreadPoolExecutor(4) as pool:
        work = [pool.submit(record_event, TextEvent(text="x")) for _ in range(2000)]
        work[100].result()
        recorder.close()
    assert len(lines(path)) + recorder.dropped == 2000


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("missing/run.jsonl", {}, FileNotFoundError, "missing"),
        ("run.jsonl.gz", {}, ValueError, "plain text"),
        ("run.jsonl", {"masking": False}, TypeError, "MaskingPolicy"),
        ("run.jsonl", {"buffer_bytes": 0}, ValueError, "buffer_bytes"),
    ],
)
def test_a_bad_argument_fails_at_once_and_leaves_no_file(tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        Recorder(tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_only_on_error_writes_all_of_the_failing_traces_and_none_of_the_others(path, drops):
    heard = []
    with recording(path, only_on_error=True), register_event_listeners([heard.append]), ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run) for run in [good_run, failing_run] * 10]
    failed = {run.result() for run in runs[1::2]}
    expected = [event.event_id for event in heard if event.span.trace_id in failed]
    assert Counter(line["event_id"] for line in lines(path)) == Counter(expected)
    assert drops == []


def test_only_on_error_writes_at_the_failure_and_keeps_work_that_outlives_the_run(path):
    with recording(path, only_on_error=True), span("run"):
        assert lines(path) == []
        record_event(ExceptionRaisedEvent(exception=ValueError()))
        assert len(lines(path)) == 2
    with recording(path, only_on_error=True):
        with suppress(ValueError), span("run"):
            late = bind(lambda: record_event(ProgressEvent(title="late")))
            raise ValueError
        late()
    assert lines(path)[-1]["title"] == "late"


def test_a_full_buffer_keeps_the_open_spans_and_the_newest_events_and_counts_the_rest(path, drops):
    with recording(path, only_on_error=True, buffer_bytes=3000) as recorder, suppress(ValueError), span("run"):
        for number in range(100):
            record_event(ProgressEvent(title=str(number)))
        raise ValueError
    start, *progress, _exception, _end = lines(path)
    assert start["event_type"] == "StartSpanEvent"
    assert 5 < len(progress) < 15
    assert [line["title"] for line in progress] == [str(number) for number in range(100 - len(progress), 100)]
    assert drops == [(100 - len(progress), "the only_on_error buffer was full")]
    assert recorder.dropped == 100 - len(progress)


def test_too_many_open_traces_is_a_counted_loss(path, drops):
    with recording(path, only_on_error=True, max_traces=2):
        for block in [span("open").start() for _ in range(3)]:
            block.end()
    assert drops == [(1, "the only_on_error buffer was full")]


def test_only_on_error_keeps_earlier_siblings_when_it_is_registered_inside_the_root(path):
    with span("request"), recording(path, only_on_error=True):
        good_run("first")
        failing_run()
    assert lines(path)[0]["span.name"] == "first"


def test_only_on_error_writes_what_led_to_a_failure_outside_any_span(path):
    with recording(path, only_on_error=True):
        record_event(ProgressEvent(title="before"))
        record_event(ExceptionRaisedEvent(exception=ValueError()))
        record_event(ProgressEvent(title="after"))
    assert [line["event_type"] for line in lines(path)] == ["ProgressEvent", "ExceptionRaisedEvent"]


def test_only_on_error_frees_the_traces_that_succeed(path):
    with recording(path, only_on_error=True):
        good_run()
        tracemalloc.start()
        for _ in range(200):
            with register_event_listeners([id]):  # a block remembers its conversations until it closes
                good_run()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 200_000


def test_a_line_that_another_process_is_still_writing_is_not_taken_for_a_torn_one(path):
    code = """
with register_event_listeners([recorder]):
    for _ in range(200):
        record_event(TextEvent(text="x" * 200_000))
"""
    with start_python(code, path) as process:
        while process.poll() is None:
            with recording(path):
                record_event(ProgressEvent(title="meanwhile"))
    assert b"\n\n" not in path.read_bytes()


def test_a_line_is_ascii_and_keeps_odd_text_and_large_numbers():
    values = ["é\x7f\u2028😀\0", 2**64, -(2**63) - 1, 1e16, 1e-7, 0.1, {"a": [None, True]}]
    program = f"""
        import json
        import eventbus as bus, eventbus.recording
        with bus.recording.Recorder("run.jsonl", bus.UNMASKED) as recorder:
            for value in {values!a}:
                recorder(bus.CustomEvent(data=value))
        print(json.dumps([json.loads(line)["data"] for line in open("run.jsonl", encoding="ascii")]))
    """
    assert run_program(program) == json.dumps(values)
