"""The pytest plugin. It lies outside the package, so that a suite imports eventbus only once a test needs it."""

from collections.abc import Iterator
from typing import Any

import pytest


def pytest_addoption(parser: Any) -> None:
    text = "run the tests that are marked `playback` against live models, and record each one's file anew, redacted"
    parser.addoption("--eventbus-record", action="store_true", help=text)


def pytest_configure(config: Any) -> None:
    config.addinivalue_line("markers", "playback(path=None, **options): answer the test's model calls from a recording")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: Any) -> None:
    if marker := item.get_closest_marker("playback"):
        from eventbus.testing._pytest import MarkedTest

        item.config.pluginmanager.register(MarkedTest(item, marker))


@pytest.fixture
def recorded_events(request: Any) -> Iterator[Any]:
    """The events of this test. A listener's error fails it."""
    from eventbus.testing._pytest import capturing

    yield from capturing(request.config)
