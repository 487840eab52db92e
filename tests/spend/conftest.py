import contextlib
import functools

import pytest

from eventbus.listeners import Budget, Quota
from tests.spend.calls import PRICES
from tests.spend.quotas import locked


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "quotas.db"
    return request.getfixturevalue("redis_server").client(decode_responses=True)


@pytest.fixture(params=["locked", "stopped", "frozen"])
def failing(request, tmp_path):
    """A store, and a block within which it fails."""

    @contextlib.contextmanager
    def stopped():
        server.stop(keep_data=True)
        yield
        server.start()

    if request.param == "locked":
        return tmp_path / "q.db", lambda: locked(tmp_path / "q.db")
    server = request.getfixturevalue("redis_server")
    return server.client(), stopped if request.param == "stopped" else server.frozen


@pytest.fixture(params=["budget", "sqlite", "redis"])
def limit(request, tmp_path):
    """Makes a budget, or a quota on one of the stores."""
    if request.param == "budget":
        return functools.partial(Budget, prices=PRICES)
    store = tmp_path / "q.db" if request.param == "sqlite" else request.getfixturevalue("redis_server").client()
    return functools.partial(Quota, "acme", period=None, store=store, prices=PRICES)
