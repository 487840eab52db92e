"""Record events to a JSON Lines file, and read them back."""

# ruff: noqa: I001
from eventbus.recording._lines import RecordingError as RecordingError
from eventbus.recording._reading import read_events as read_events, replay as replay
from eventbus.recording._recorder import Recorder as Recorder
from eventbus.recording._resume import ResumeError as ResumeError, resume as resume
from eventbus.recording._runs import (
    RecordedRun as RecordedRun,
    RecordedSpan as RecordedSpan,
    RunSummary as RunSummary,
    read_runs as read_runs,
)
