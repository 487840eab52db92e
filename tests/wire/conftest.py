import pytest

import eventbus as bus
from tests.wire.canned import Canned


@pytest.fixture
def wire():
    with bus.instrument(libraries=["http"]):
        yield


@pytest.fixture
def canned():
    with Canned() as server:
        yield server
