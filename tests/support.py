import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from eventbus import EventListener, TextEvent, record_event


class Heard(EventListener):
    """Collects events."""

    def __init__(self):
        self.events = []

    def __call__(self, event):
        self.events.append(event)

    def of(self, cls):
        return [event for event in self.events if isinstance(event, cls)]

    @property
    def texts(self):
        return [event.text for event in self.of(TextEvent)]


def say(text):
    record_event(TextEvent(text=str(text)))


def run_program(source, *arguments, timeout=60, **environment):
    """Run a program in a new interpreter, and return what it printed. It must end well and print no error."""
    root = str(Path(__file__).parent.parent)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.py")).write_text(textwrap.dedent(source), "utf-8")
        command, environment = [sys.executable, path, *arguments], {**os.environ, "PYTHONPATH": root, **environment}
        run = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=environment, cwd=folder)
    assert (run.returncode, run.stderr) == (0, ""), run.stderr
    return run.stdout.strip()


def wait_until(condition, seconds=30, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return result
