"""The pytest plugin: the `recorded_events` fixture, and the `playback` marker with `--eventbus-record`."""

import contextlib
import hashlib
import inspect
import os
import re
import unittest
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

import eventbus
from eventbus.recording import Recorder
from eventbus.testing._capture import CapturedEvents, capture_events
from eventbus.testing._playback import observing_mcp, playback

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
        #: The test's and its subtests'. A subtest, or a test of unittest, fails with no exception from the call.
        self.outcomes: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        with self._block():
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_call")
    def pytest_inside_every_block(self, item: Any) -> Generator[None, Any, Any]:
        """anyio and unittest run an async test in a context that they made before the block was opened."""
        __tracebackhide__ = True
        with pytest.MonkeyPatch.context() as patches:
            if inspect.iscoroutinefunction(getattr(item, "obj", None)):
                patches.setattr(item, "obj", eventbus.bind(item.obj))
                if isinstance(item.instance, unittest.TestCase):
                    patches.setattr(item.instance, item.name, item.obj)
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self.outcomes.add(report.outcome)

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
    if given or not request.config.getoption("--eventbus-record", False):
        with _AroundCall(lambda: _playing(path, options, can_record=not given)).registered(request):
            yield
        return
    draft = path.with_suffix(f".{os.getpid()}.partial")
    around = _AroundCall(lambda: _recording(draft, request.node.name))
    with around.registered(request):
        yield
    if around.outcomes == {"passed"}:  # any other test leaves its earlier file as it was
        draft.replace(path)
    draft.unlink(missing_ok=True)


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
    """The test is one span, and so one run. A call that the file would lack is refused, as it is in playback."""
    __tracebackhide__ = True
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        eventbus.instrument(libraries="all", outside_blocks="refuse"),
        observing_mcp(),
        Recorder(path, eventbus.REDACTED, chunks="first") as recorder,
        eventbus.register_event_listeners([recorder]),
        eventbus.span(name),
    ):
        yield
