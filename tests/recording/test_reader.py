import codecs
import gzip
import io
import json
import lzma
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventbus import (
    UNMASKED,
    Event,
    LlmGenerationRequestEvent,
    Public,
    TextEvent,
    TokenUsage,
    is_masked,
    record_event,
    register_event_listeners,
)
from eventbus.listeners import RunStats
from eventbus.recording import RecordingError, read_events, replay
from tests.recording.runs import failing_run, good_run, recording

TEXTS = ["plain", "é 日本 😀", "line\u2028break\x85", '{"format_version":1}']
RECORDS = [{"format_version": 1, **TextEvent(text=text).to_tracing_info(False)} for text in TEXTS]
LINES = [json.dumps(record, ensure_ascii=False, separators=(",", ":")) for record in RECORDS]
TEXT = "".join(line + "\n" for line in LINES)
HALVES = ["\n".join(LINES[:2]) + "\n", "\n".join(LINES[2:]) + "\n"]

FORMS = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.strip().encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "powershell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 without a bom": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "blank lines": ("\n \n" + TEXT.replace("\n", "\n\t\n\n")).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip of utf-16": gzip.compress(TEXT.encode("utf-16")),
    "joined gzip": b"".join(gzip.compress(half.encode()) for half in HALVES),
    "joined with boms": b"".join(half.encode("utf-8-sig") for half in HALVES),
    "joined utf-16": b"".join(half.encode("utf-16") for half in HALVES),
    "joined without a newline": b"".join(half.strip().encode("utf-8-sig") for half in HALVES),
    "sorted keys": "\n".join(json.dumps(record, sort_keys=True) for record in RECORDS).encode(),
    "bare tracing dicts": TEXT.replace('{"format_version":1,', "{").encode(),
    "times as doubles": "\n".join(json.dumps({**one, "timestamp": 1.7e18}) for one in RECORDS).encode(),
    "zeros at the start": bytes(500) + TEXT.encode(),
    "zeros from a power cut": HALVES[0].encode() + bytes(500) + HALVES[1].encode(),
}


class Trickle(io.RawIOBase):
    """Gives one byte at a time, as a slow pipe may."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def read(self, size):
        return self.data.read(1)


def texts(data):
    return [event.text for event in read_events(io.BytesIO(data))]


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_have_them(form, tmp_path, caplog):
    (tmp_path / "run").write_bytes(FORMS[form])
    assert [event.text for event in read_events(tmp_path / "run")] == TEXTS
    assert [event.text for event in read_events(Trickle(FORMS[form]))] == TEXTS
    assert caplog.messages == []


def test_standard_input_and_text_streams(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FORMS["gzip"])))
    assert [event.text for event in read_events("-")] == TEXTS
    assert [event.text for event in read_events(io.StringIO(TEXT))] == TEXTS


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINES[0][:50].encode(), "torn"),
        (b"INFO password=hunter2", "not JSON"),
        (b"2026-01-01 12:00 hunter2", "not JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"level": "hunter2"}', "'event_type' is missing"),
        (b'{"format_version": "one"}', "not a version number"),
        (b"[" * 100_000, "not JSON"),
        (LINES[0].replace("plain", "café").encode("cp1252"), "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_skipped_with_its_number_and_is_not_quoted(line, reason, caplog):
    assert texts(HALVES[0].encode() + b"\n" + line + b"\n" + HALVES[1].encode()) == TEXTS
    (warning,) = caplog.messages
    assert "line 4" in warning and reason in warning and "hunter2" not in warning


def test_warnings_are_capped_and_the_rest_counted(caplog):
    assert texts(b"junk\n" * 25 + TEXT.encode() + b"junk\n" * 5) == TEXTS
    assert len(caplog.messages) == 21
    assert "line 1:" in caplog.messages[0] and "10 more lines" in caplog.messages[-1]


def test_a_cut_gzip_file_gives_what_it_has(caplog):
    assert texts(gzip.compress(HALVES[0].encode()) + gzip.compress(HALVES[1].encode())[:30]) == TEXTS[:2]
    assert "after line 2: its gzip data is cut short" in caplog.text


def test_utf_16_that_is_cut_inside_a_character_gives_what_it_has(caplog):
    assert texts(TEXT.encode("utf-16") + b"{") == TEXTS
    assert "after line 4: its text is cut short" in caplog.text


def test_a_large_gzip_file_is_read_whole():
    assert texts(gzip.compress(TEXT.encode() * 1000)) == TEXTS * 1000


def test_a_line_past_the_limit_is_skipped(caplog):
    endless = gzip.compress(b"x" * 2**20) * 129
    assert texts(endless + gzip.compress(b"\n" + TEXT.encode())) == TEXTS
    assert "line 1: it is longer than" in caplog.text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"\n\n", "it is empty"),
        (b"a,b\n1,2\n", "line 1 is not an event"),
        (json.dumps(RECORDS).encode(), "an array"),
        (json.dumps(RECORDS[0], indent=2).encode(), "indented JSON"),
        (lzma.compress(TEXT.encode()), "compressed with xz"),
        (codecs.BOM_UTF16_LE + b"\0\xd8" + TEXT.encode("utf-16-le"), "save it as UTF-8"),
        (b"\x1f\x8b not gzip at all", "damaged"),
        (b'\n{"format_version": 3}', "line 2: format version 3 is newer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_gets_one_message_with_the_cause(data, cause, tmp_path, caplog):
    (tmp_path / "odd.jsonl").write_bytes(data)
    with pytest.raises(RecordingError, match=f"odd.jsonl.*{cause}"):
        list(read_events(tmp_path / "odd.jsonl"))
    assert caplog.messages == []


@given(st.integers(0, len(TEXT.encode())))
def test_a_cut_at_any_byte_loses_no_record_but_the_torn_one(cut):
    kept = TEXT.encode()[:cut]
    whole = sum(line.encode() in kept for line in LINES)
    assert texts(kept + LINES[0].encode()) == [*TEXTS[:whole], TEXTS[0]]


def test_events_come_back_typed_and_equal_in_all_that_was_written(tmp_path):
    @dataclass(frozen=True)
    class CacheHit(Event):
        store: Public[str]

    heard = []
    with recording(tmp_path / "run", UNMASKED), register_event_listeners([heard.append]):
        good_run()
        record_event(CacheHit(store="redis"))
    read = list(read_events(tmp_path / "run"))
    assert list(map(type, read)) == list(map(type, heard))
    assert [event.to_tracing_info(False) for event in read] == [event.to_tracing_info(False) for event in heard]


def test_replay_gives_the_totals_of_the_live_run_and_no_made_up_content(tmp_path):
    live, again, heard = RunStats(), RunStats(), []
    with recording(tmp_path / "run"), register_event_listeners([live]):
        good_run()
        failing_run()
    with register_event_listeners([again, heard.append], raise_errors=True):
        assert replay(tmp_path / "run") == len(heard) == 21
    assert again.usage == live.usage == TokenUsage(2000, 200)
    assert (again.cost, again.tool_calls) == (live.cost, live.tool_calls)
    assert live.bytes_sent > 0 and again.bytes_sent is None
    prompts = [event.prompt for event in heard if isinstance(event, LlmGenerationRequestEvent)]
    assert [is_masked(prompt.messages) for prompt in prompts] == [True, True]


def test_a_replay_into_the_same_file_ends(tmp_path):
    with recording(tmp_path / "run"):
        good_run()
        assert replay(tmp_path / "run") == 7
    assert len(list(read_events(tmp_path / "run"))) == 14
