import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from collections import defaultdict

import pytest

from eventbus import ProgressEvent, record_event
from eventbus.recording import Recorder, read_events
from tests.cli.commands import eventbus, start
from tests.recording.runs import recording

WRITER = """
import itertools, os, sys
from eventbus import *
from eventbus.recording import Recorder
recorder = Recorder(sys.argv[1], max_bytes=20_000, backups=10_000)
writer = next((number for number in range(3) if not os.fork()), 3)
with register_event_listeners([recorder], raise_errors=True):
    for number in range(600):
        record_event(ProgressEvent(name=str(writer), title=str(number)))
        if writer == 0 and number == 300:  # dies in the middle of its next rotation, with the lock held
            rename = os.replace
            os.replace = lambda *names: (rename(*names), os.kill(os.getpid(), 9))
        if writer == 0:
            os.write(1, b".")
    if writer == 0:
        os.kill(os.getpid(), 9)
assert recorder.dropped == 0
if writer == 3:
    assert sorted(os.wait()[1] for _ in range(3)) == [0, 0, 9]
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def write(*titles):
    for title in titles:
        record_event(ProgressEvent(title=str(title)))


def titles(source):
    return [event.title for event in read_events(source)]


def numbers(*bounds):
    return [str(number) for number in range(*bounds)]


@pytest.mark.parametrize("action", ["delete", "rename", "rename and create"])
def test_the_recorder_follows_its_path(path, action):
    with recording(path) as recorder:
        write("before")
        path.unlink() if action == "delete" else path.rename(path.with_name("old"))
        if action == "rename and create":
            path.touch(0o644)
        write(*range(100))
    assert (titles(path), recorder.dropped, stat.S_IMODE(path.stat().st_mode)) == (numbers(100), 0, 0o600)


def test_a_deleted_folder_is_a_counted_loss_until_it_is_back(tmp_path, drops):
    (folder := tmp_path / "logs").mkdir()
    with recording(folder / "run") as recorder:
        shutil.rmtree(folder)
        write("lost")
        folder.mkdir()
        write("kept")
    assert (titles(folder / "run"), recorder.dropped) == (["kept"], 1)
    assert "the file is gone" in drops[0][1]


def test_a_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    with recording("run"):
        os.chdir("elsewhere")
        write("one")
    assert (titles(tmp_path / "run"), os.listdir()) == (["one"], [])


def test_only_the_newest_files_stay_and_none_is_too_large(path):
    with recording(path, max_bytes=2000, backups=11):
        write(*range(200))
    files = list(path.parent.iterdir())
    assert {file.name for file in files} == {"run.jsonl", *(f"run.jsonl.{number}" for number in range(1, 12))}
    assert all(file.stat().st_size <= 2000 and stat.S_IMODE(file.stat().st_mode) == 0o600 for file in files)
    kept = titles(f"{path}*")
    assert kept == numbers(200 - len(kept), 200) == titles(sorted(files))
    assert len(kept) > 60


def test_an_event_larger_than_the_limit_gets_a_file_of_its_own(path):
    with recording(path, max_bytes=10):
        write(*range(3))
    assert (titles(f"{path}*"), len(os.listdir(path.parent))) == (numbers(3), 3)


def test_four_processes_rotate_and_one_is_killed_as_it_does(path):
    done = subprocess.run([sys.executable, "-c", WRITER, path], capture_output=True, check=True)
    assert done.stderr == b""
    for file in path.parent.iterdir():
        assert all(map(json.loads, file.read_text().splitlines()))
        assert file.stat().st_size < 22_000
    by_writer = defaultdict(list)
    for event in read_events(f"{path}*"):
        by_writer[event.name].append(event.title)
    assert by_writer == {"0": numbers(len(done.stdout)), **dict.fromkeys("123", numbers(600))}


def test_a_set_that_rotates_while_it_is_read_gives_each_event_once(path):
    with recording(path, max_bytes=2000, backups=100):
        write(*range(50))
        seen = []
        for event in read_events(f"{path}*"):
            seen.append(event.title)
            write("later", "later")
    assert seen == numbers(50)


def test_a_file_that_rotates_away_before_its_turn_is_warned_of(path, caplog):
    with recording(path, max_bytes=2000, backups=2):
        write(*range(50))
        events = read_events(f"{path}*")
        next(events)
        write(*["later"] * 50)
        assert "later" not in [event.title for event in events]
    assert "deleted or replaced before it could be read" in caplog.text


def test_a_rotation_that_fails_loses_nothing(path, caplog):
    (path.parent / "run.jsonl.1").mkdir()
    with recording(path, max_bytes=500, backups=1) as recorder:
        write(*range(20))
    assert (titles(path), recorder.dropped, caplog.text.count("cannot be rotated")) == (numbers(20), 0, 1)


def test_a_command_says_when_it_is_given_only_the_newest_file(path):
    with recording(path, max_bytes=2000):
        write(*range(20))
    assert f"name them all with {path}*" in eventbus("stats", path).err
    code, out, err = eventbus("stats", "--json", f"{path}*")
    assert (code, json.loads(out)["events"], err) == (0, 20, "")


def test_follow_reads_the_set_and_then_keeps_up_with_several_rotations_at_once(path):
    with recording(path, max_bytes=2000, backups=100):
        write(*range(30))
        with start("show", "-f", f"{path}*", encoding="utf-8") as process:
            watchdog = threading.Timer(60, process.kill)
            watchdog.start()
            lines = [process.stdout.readline() for _ in range(30)]
            for burst in (range(30, 100), range(100, 130)):
                write(*burst)
                time.sleep(0.05)
            lines += [process.stdout.readline() for _ in range(100)]
            process.send_signal(signal.SIGINT)
            watchdog.cancel()
            assert process.communicate() == ("", "")
    assert [line.partition("title=")[2].strip() for line in lines] == numbers(130)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_bytes": 0}, "max_bytes"), ({"max_bytes": 1, "backups": 0}, "backups"), ({"backups": 3}, "needs max_bytes")],
)
def test_a_bad_limit_fails_at_once(path, options, message):
    with pytest.raises(ValueError, match=message):
        Recorder(path, **options)
    assert not path.exists()


def test_a_link_to_a_rotated_recording_leads_to_its_set(tmp_path):
    (tmp_path / "disk").mkdir()
    (link := tmp_path / "current.jsonl").symlink_to(real := tmp_path / "disk" / "run.jsonl")
    with recording(link, max_bytes=2000, backups=100):
        for number in range(40):
            record_event(ProgressEvent(name=str(number), title=""))

    assert f"name them all with {real}*" in eventbus("stats", link)[2]
    assert [event.name for event in read_events([link, f"{real}.*"])] == list(map(str, range(40)))
