import json
import os

import pytest

from eventbus import MASK, EndSpanEvent, StepInvocationStartEvent
from eventbus.cli import main
from eventbus.recording import read_events


def test_the_demo_reads_a_real_folder_and_masks_what_it_records(tmp_path, capsys):
    folder, recording = tmp_path / "folder", tmp_path / "run.jsonl"
    (folder / "deep").mkdir(parents=True)
    (folder / "short.txt").write_text("one\n")
    (folder / "deep" / "private-notes.txt").write_text("a\r\nb\r\nc", encoding="utf-16")
    (folder / "image.png").write_bytes(b"\0\n" * 50)
    assert main(["demo", str(folder), "--record", str(recording)]) == 0
    output = capsys.readouterr().out
    assert "The model is scripted" in output
    assert "deep/private-notes.txt has the most lines: 3. I read 2 of 3 files." in output
    assert json.loads(output[output.index("{") : output.rindex("}") + 1])["completion"] == MASK
    assert "private-notes" not in recording.read_text()
    events = list(read_events(recording))
    assert [event.span.name for event in events if isinstance(event, EndSpanEvent) and event.outcome != "ok"] == [
        "read_file"
    ]
    names = {event.span.span_id: event.span.name for event in events}
    steps = [event for event in events if isinstance(event, StepInvocationStartEvent)]
    assert {names[step.span.parent_span_id] for step in steps} == {"longest_files"}


def test_the_default_folder_works_from_anywhere(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["demo"]) == 0
    assert "has the most lines" in capsys.readouterr().out


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_and_links_are_not_read(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(__file__)
    assert main(["demo", str(tmp_path)]) == 0
    assert "no readable text files" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message", "code"),
    [
        (["no-such-folder"], "No such file", 1),
        ([__file__], "Not a directory", 1),
        (["--model", "m"], "go together", 2),
        (["--base-url", "http://127.0.0.1"], "go together", 2),
    ],
)
def test_bad_input_is_one_line(arguments, message, code, capsys):
    assert main(["demo", *arguments]) == code
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_demo_runs_on_a_real_model(llm_url, tmp_path, capsys):
    pytest.importorskip("openai")
    assert main(["demo", str(tmp_path), "--base-url", f"{llm_url}/v1", "--model", "smollm2"]) == 0
    output = capsys.readouterr().out
    assert "scripted" not in output
    assert json.loads(output[output.rindex("\n{") :])["completion.token_usage.input_tokens"] > 0
