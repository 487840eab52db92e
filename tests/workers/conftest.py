import pytest

from eventbus import register_event_listeners
from tests.workers.checks import Home
from tests.workers.ways import Way


@pytest.fixture(params=["local", "redis"])
def way(request):
    return Way(request.getfixturevalue("redis_server") if request.param == "redis" else None)


@pytest.fixture
def home():
    with register_event_listeners([home := Home()]):
        yield home


@pytest.fixture
def skip_the_silence(monkeypatch):
    """Call it once a worker is dead or frozen, and its home over Redis takes it for dead at once."""
    return lambda seconds=0: monkeypatch.setattr("eventbus.workers._redis._SILENCE_SECONDS", seconds)
