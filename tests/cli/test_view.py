import shutil
import stat

import pytest

from eventbus import UNMASKED, tool_span
from tests.cli.commands import eventbus
from tests.recording.runs import SECRET, VERSION_1, ask, recording


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def test_the_page_is_private_redacted_and_names_no_folder(path, tmp_path):
    key, output = "sk-" + "a" * 48, tmp_path / "page.html"
    with recording(path, UNMASKED), tool_span("t", {"note": f"use {key}"}):
        ask()
    assert eventbus("view", path, "-o", output) == (0, "", f"eventbus: wrote 1 run to {output}\n")
    html = output.read_text("utf-8")
    assert SECRET in html and key not in html and str(tmp_path) not in html
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
    eventbus("view", path, "-o", output, "--masking", "masked")
    assert SECRET not in output.read_text("utf-8")


def test_it_does_not_overwrite_a_recording(path):
    shutil.copy(VERSION_1, path)
    code, _, err = eventbus("view", "-o", path, VERSION_1)
    assert code == 1 and "not an HTML page" in err
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_running_out_of_memory_is_one_line_that_names_the_filters(monkeypatch, tmp_path):
    def build_runs(*_):
        raise MemoryError

    monkeypatch.setattr("eventbus.recording._page.build_runs", build_runs)
    code, _, err = eventbus("view", VERSION_1, "-o", tmp_path / "page.html")
    assert code == 1 and err.count("\n") == 1 and "do not fit in memory; pick fewer with --trace or --since" in err
