"""Record events to a JSON Lines file, and read them back."""

from eventbus._files.format import RecordingError
from eventbus.recording._reader import read_events, replay
from eventbus.recording._recorder import Recorder

__all__ = ["Recorder", "RecordingError", "read_events", "replay"]
