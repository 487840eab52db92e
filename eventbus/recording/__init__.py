"""Record events to a JSON Lines file, and read them back."""

from eventbus.recording._lines import RecordingError
from eventbus.recording._reader import read_events, replay
from eventbus.recording._recorder import Recorder
from eventbus.recording._runs import RecordedRun, RecordedSpan, read_runs
from eventbus.recording._summary import RunSummary

__all__ = [
    "RecordedRun",
    "RecordedSpan",
    "Recorder",
    "RecordingError",
    "RunSummary",
    "read_events",
    "read_runs",
    "replay",
]
