"""Reading a recording back."""

from collections.abc import Iterator

from eventbus import Event, record_event
from eventbus._files.reading import Source, name_of, parse_events, read_chunks


def read_events(path: Source) -> Iterator[Event]:
    """Stream the events of a recording: a path, "-" for standard input, or an open file.

    A line that is not an event is skipped with a logged warning. Raises `RecordingError` if the file holds no
    events, or on reaching a line of a newer format version.
    """
    return parse_events(read_chunks(path), name_of(path))


def replay(path: Source) -> int:
    """Record each event of a recording again, for the current listeners, and return how many there were."""
    count = 0
    for event in read_events(path):
        record_event(event)
        count += 1
    return count
