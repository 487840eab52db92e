"""Reading a recording back."""

from collections.abc import Iterator

from eventbus import Event, record_event
from eventbus.recording._inputs import Inputs, Sources


def read_events(path: Sources) -> Iterator[Event]:
    """Stream the events of a recording: a path or a pattern, "-" for standard input, an open file, or a list of those.

    A line that is not an event is skipped with a logged warning. Raises `RecordingError` if the files hold no
    events, or on reaching a line of a newer format version.
    """
    yield from Inputs(path).events()


def replay(path: Sources) -> int:
    """Record each event of a recording again, for the current listeners, and return how many there were."""
    count = 0
    for event in read_events(path):
        record_event(event)
        count += 1
    return count
