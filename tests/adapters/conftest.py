import pytest


@pytest.fixture
def nothing_logged(failures, caplog):
    """An adapter logs what it could not read, rather than raising."""
    yield
    assert not failures
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("eventbus")]
