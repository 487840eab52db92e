"""The pytest plugin: the `recorded_events` fixture, and the `playback` marker with `--eventbus-record`."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

import eventbus
from eventbus.recording import Recorder
from eventbus.testing._capture import CapturedEvents, capture_events
from eventbus.testing._playback import playback

_MAX_NAME = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "run the tests that are marked `playback` against live models, and record each one's file anew, redacted"
    parser.addoption("--eventbus-record", action="store_true", help=text)


def pytest_configure(config: pytest.Config) -> None:
    text = (
        "playback(path=None, **options): answer the test's model calls from its recording, as eventbus.testing.playback"
    )
    config.addinivalue_line("markers", text)


class _AroundCall:
    """Fails the test itself. A fixture alone could only report an error after the test had passed."""

    def __init__(self, block: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._block = block

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        with self._block():
            return (yield)

    @contextlib.contextmanager
    def registered(self, request: pytest.FixtureRequest) -> Iterator[None]:
        request.config.pluginmanager.register(self)
        yield
        request.config.pluginmanager.unregister(self)


@pytest.fixture
def recorded_events(request: pytest.FixtureRequest) -> Iterator[CapturedEvents]:
    """The events of this test. A listener's error fails it."""
    with capture_events() as captured, _AroundCall(captured._checked).registered(request):
        yield captured


@pytest.fixture(autouse=True)
def _eventbus_playback(request: pytest.FixtureRequest) -> Iterator[None]:
    """Plays or records a test that has the `playback` marker."""
    if (marker := request.node.get_closest_marker("playback")) is None:
        yield
        return
    options = dict(marker.kwargs)
    given = marker.args[0] if marker.args else options.pop("path", None)
    path = request.path.parent / given if given else _own_file(request.node)
    # A file that the marker names came from elsewhere, such as production, and is never recorded over.
    if request.config.getoption("--eventbus-record", False) and not given:
        around = _AroundCall(lambda: _recording(path, request.node.name))
    else:
        around = _AroundCall(lambda: _playing(path, options, can_record=not given))
    with around.registered(request):
        yield


def _own_file(test: pytest.Item) -> Path:
    """A name that had to be changed gets a digest, so that two tests never share a file."""
    name = test.nodeid.partition("::")[2].replace("::", ".")
    if (plain := re.sub(r"[^\w.\[\]-]", "_", name)[:_MAX_NAME]) != name:
        plain += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return test.path.parent / "runs" / test.path.stem / f"{plain}.jsonl"


@contextlib.contextmanager
def _playing(path: Path, options: dict[str, Any], *, can_record: bool) -> Iterator[None]:
    __tracebackhide__ = True
    if not path.is_file():
        advice = "; run pytest with --eventbus-record to make it from a live run" if can_record else ""
        pytest.fail(f"there is no recording at {path}{advice}", pytrace=False)
    with playback(path, **options):
        yield


@contextlib.contextmanager
def _recording(path: Path, name: str) -> Iterator[None]:
    """The test is one span, and so one run. A test that fails leaves its earlier file as it was."""
    __tracebackhide__ = True
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with (
            eventbus.instrument(libraries="all"),
            Recorder(draft, eventbus.REDACTED, chunks="first") as recorder,
            eventbus.register_event_listeners([recorder]),
            eventbus.span(name),
        ):
            yield
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
