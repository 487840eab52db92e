"""Record events to a JSON Lines file, and read them back."""

from eventbus.recording._lines import RecordingError
from eventbus.recording._reading import read_events, replay
from eventbus.recording._recorder import Recorder
from eventbus.recording._resume import ResumeError, resume
from eventbus.recording._runs import RecordedRun, RecordedSpan, RunSummary, read_runs

__all__ = [
    "RecordedRun",
    "RecordedSpan",
    "Recorder",
    "RecordingError",
    "ResumeError",
    "RunSummary",
    "read_events",
    "read_runs",
    "replay",
    "resume",
]
