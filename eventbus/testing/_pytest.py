"""The work of the pytest plugin: the `recorded_events` fixture, and the `playback` marker with `--eventbus-record`."""

import contextlib
import hashlib
import inspect
import itertools
import os
import re
import unittest
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

import eventbus
from eventbus._support.patches import observe
from eventbus._wire.answers import PlaybackError, answerers_here
from eventbus.recording import Recorder
from eventbus.testing._capture import CapturedEvents, capture_events
from eventbus.testing._playback import playback
from eventbus.testing._scripts import scripted_models

_MAX_NAME = 120


class _AroundCall:
    """A plugin for one test, which can fail the test itself. A fixture could only report an error after it passed."""

    def __init__(self, checked: Any) -> None:
        self._checked = checked

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: Any) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        with self._checked(), pytest.MonkeyPatch.context() as patches:
            # anyio and unittest run an async test in a context that they made before the block was opened.
            if inspect.iscoroutinefunction(getattr(item, "obj", None)):
                patches.setattr(item, "obj", eventbus.bind(item.obj))
                if isinstance(item.instance, unittest.TestCase):
                    patches.setattr(item.instance, item.name, item.obj)
            return (yield)


def capturing(config: pytest.Config) -> Iterator[CapturedEvents]:
    with capture_events() as captured:
        config.pluginmanager.register(plugin := _AroundCall(captured._checked))
        yield captured
        config.pluginmanager.unregister(plugin)


class MarkedTest(_AroundCall):
    """Plays or records a test with its own fixtures. Those of a wider scope are set up before the block opens."""

    def __init__(self, test: pytest.Item, marker: pytest.Mark) -> None:
        super().__init__(self._playing)
        self._test, self._options = test, dict(marker.kwargs)
        self._given = marker.args[0] if marker.args else self._options.pop("path", None)
        self._path = test.path.parent / self._given if self._given else _own_file(test)
        # A file that the marker names came from elsewhere, such as production, and is never recorded over.
        self._is_recording = not self._given and test.config.getoption("--eventbus-record")
        self._draft = self._path.with_suffix(f".{os.getpid()}.partial")
        self._blocks = contextlib.ExitStack()
        self._is_open, self._has_passed = False, True
        self._raising_failure: Any = contextlib.nullcontext

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if fixturedef.scope == "function" and not self._is_open:
            self._open()

    def _open(self) -> None:
        self._is_open = True
        self._test.addfinalizer(self._close)  # before its fixtures add theirs, so it runs after them
        try:
            self._blocks.enter_context(self._block())
        except Exception as error:  # raised from a fixture's hook, it would break that fixture for later tests
            refusal = error if isinstance(error, PlaybackError) else PlaybackError(f"{type(error).__name__}: {error}")
            self._blocks.enter_context(scripted_models(itertools.repeat(refusal)))
            answerers_here()[0].fail(refusal)
        for answerer in answerers_here()[:1]:
            self._raising_failure = answerer.raising_failure

    def _block(self) -> contextlib.AbstractContextManager[None]:
        if self._is_recording:
            return _recording(self._draft, self._test.name)
        if not self._path.is_file():
            advice = "" if self._given else "; run pytest with --eventbus-record to make it from a live run"
            raise PlaybackError(f"there is no recording at {self._path}{advice}")
        return playback(self._path, **self._options)

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        __tracebackhide__ = True
        has_fixtures = self._is_open
        if not has_fixtures:
            self._open()
        with self._raising_failure():  # a test whose recording was refused does not begin
            pass
        with self._raising_failure():
            yield
        if not has_fixtures:
            self._close()

    def _close(self) -> None:
        __tracebackhide__ = True
        try:
            self._blocks.close()
        except PlaybackError:
            if self._has_passed:  # one that has failed needs no second error
                raise

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Also hears of subtests and of unittest's tests, which fail with no exception from the call."""
        self._has_passed &= report.passed
        if report.when == "teardown":
            self._test.config.pluginmanager.unregister(self)
            if self._is_recording and self._has_passed:  # any other test leaves its earlier file as it was
                self._draft.replace(self._path)
            self._draft.unlink(missing_ok=True)


def _own_file(test: pytest.Item) -> Path:
    """A name that had to be changed gets a digest, so that two tests never share a file."""
    name = test.nodeid.partition("::")[2].replace("::", ".")
    if (plain := re.sub(r"[^\w.\[\]-]", "_", name)[:_MAX_NAME]) != name:
        plain += "-" + hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return test.path.parent / "runs" / test.path.stem / f"{plain}.jsonl"


@contextlib.contextmanager
def _recording(path: Path, name: str) -> Iterator[None]:
    """The test is one span, and so one run. A call that the file would lack is refused, as it is in playback."""
    __tracebackhide__ = True
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        observe(outside_blocks="refuse", with_mcp=True),
        Recorder(path, eventbus.REDACTED) as recorder,
        eventbus.register_event_listeners([recorder]),
        eventbus.span(name),
    ):
        yield
