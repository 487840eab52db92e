import json
import os
from pathlib import Path

import pytest

import eventbus as bus


@pytest.fixture(autouse=True)
def _wire():
    with bus.instrument(libraries=["http"]):
        yield


@pytest.fixture
def recorded():
    """Reads the rows of a file of real conversations."""
    folder = os.environ.get("EVENTBUS_TEST_RECORDINGS") or pytest.skip("EVENTBUS_TEST_RECORDINGS names no folder")
    return lambda name: [json.loads(line) for line in Path(folder, name).read_text("utf-8").splitlines()]
