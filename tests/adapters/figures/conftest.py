import socket
from datetime import UTC, datetime

import pytest

from eventbus._core import sources
from tests.adapters.figures.providers import Providers

# Rates change with the date.
NOW = datetime(2026, 12, 20, 12, tzinfo=UTC)


@pytest.fixture
def providers(monkeypatch, nothing_logged):
    """Every httpx client gets a mock transport, so a provider's URL is only a name.

    LiteLLM's Rust core uses no such client, so test its Messages API and OCR against the ledger instead.
    """
    mock = Providers()
    monkeypatch.setattr(sources, "wall_ns", lambda: int(NOW.timestamp()) * 10**9)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: pytest.fail("a client went past the mock"))
    monkeypatch.setenv("DISABLE_AIOHTTP_TRANSPORT", "True")  # for LiteLLM
    monkeypatch.setenv("LITELLM_RUST", "false")
    for name in ("httpx", "httpx2"):
        mock.stand_in_for(pytest.importorskip(name), monkeypatch)
    return mock
