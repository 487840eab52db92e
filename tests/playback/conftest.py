import contextlib

import pytest

import eventbus as bus
from eventbus.recording import Recorder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def recording(path):
    """A `with` block that records one run to `path`, as production would."""

    @contextlib.contextmanager
    def record(masking=bus.REDACTED, libraries="all"):
        with (
            bus.instrument(libraries=libraries),
            Recorder(path, masking) as recorder,
            bus.register_event_listeners([recorder]),
            bus.span("request"),
        ):
            yield

    return record
