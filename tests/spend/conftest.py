import pytest


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "quotas.db"
    return request.getfixturevalue("redis_server").client(decode_responses=True)
