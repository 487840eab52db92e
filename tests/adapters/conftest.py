import pytest

from tests.ledger_formats import FORMATS


@pytest.fixture
def nothing_logged(failures, caplog):
    """An adapter logs what it could not read, rather than raising."""
    yield
    assert not failures
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("eventbus")]


@pytest.fixture
def searching(monkeypatch):
    """Each Responses reply has a hosted web search. Gives the usage's details that this should add."""
    plain = FORMATS["responses"]

    def with_search(request, reply):
        whole, events = plain(request, reply)
        action = {"type": "search", "query": "weather"}
        whole["output"].insert(0, {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": action})
        return whole, events

    monkeypatch.setitem(FORMATS, "responses", with_search)
    return {"web_searches": 1}
