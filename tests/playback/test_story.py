"""From a request that failed in production to a green test, as the manual tells it, and the pytest marker."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from eventbus.cli import main
from tests.ledger import Reply

pytest.importorskip("httpx")

ROOT = Path(__file__).parents[2]
OTHER_PLUGINS = {point.name for point in entry_points(group="pytest11")} - {"eventbus.testing"}

APP = """
import os
from eventbus import traced
from tests.playback.asking import agent

URL, IS_FIXED = os.environ["MODEL_URL"], "FIXED" in os.environ


@traced(kind="tool")
def find_order(order):
    assert "LIVE" in os.environ, "a test has no database"
    return {"total": None, "customer": "ana@example.com"}


def refund(order):
    total = find_order(order)["total"]
    return round((total or 0) if IS_FIXED else total, 2)


def handle(question):
    return agent(URL, question, {"refund": refund})
"""
PRODUCTION = """
import contextlib, app, eventbus
from eventbus.recording import Recorder

eventbus.instrument(libraries="all")
with Recorder("failed.jsonl", eventbus.REDACTED, only_on_error=True) as failures:
    for question in ("Hello", "Refund order 7"):
        with eventbus.register_event_listeners([failures]), contextlib.suppress(TypeError), eventbus.span("request"):
            app.handle(question)
"""
TEST = """
import app, pytest


@pytest.mark.playback("case.jsonl", tools=["find_order"], then=["Nothing to refund."])
def test_an_order_with_no_total():
    assert app.handle("Refund order 7") == "Nothing to refund."
"""


@pytest.fixture
def project(tmp_path, ledger):
    """Runs Python in a user's project, and returns its exit status and what it printed."""
    (tmp_path / "app.py").write_text(APP)
    # The checkout may not be installed, so this stands for its metadata.
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    (metadata := tmp_path / "checkout-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: checkout\nVersion: 1")
    (metadata / "entry_points.txt").write_text("\n".join(["[pytest11]", *map("=".join, points.items())]))
    ledger.script = lambda request: (
        Reply(tool_calls=[("refund", {"order": 7})]) if "Refund" in request.text else "Hi, bo@example.com"
    )

    def run(*arguments, **environment):
        environment |= {
            "PYTHONPATH": str(ROOT),
            "MODEL_URL": ledger.url,
            "PYTEST_ADDOPTS": " ".join(f"-p no:{name}" for name in OTHER_PLUGINS if name not in arguments),
        }
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    return run


def test_a_failed_request_becomes_a_red_test_and_then_a_green_one(project, tmp_path, ledger):
    assert project("-c", PRODUCTION, LIVE="1") == (0, "")
    assert main(["extract", str(tmp_path / "failed.jsonl"), "--failures", "-o", str(tmp_path / "case.jsonl")]) == 0
    assert "Hello" not in (case := (tmp_path / "case.jsonl").read_text()) and "ana@" not in case
    (tmp_path / "test_refunds.py").write_text(TEST)
    ledger.reset()
    status, output = project("-m", "pytest")
    assert status == 1 and "TypeError" in output and "NoneType" in output, output
    status, output = project("-m", "pytest", "--eventbus-record", FIXED="1")  # which leaves a named file alone
    assert (status, ledger.requests, (tmp_path / "case.jsonl").read_text()) == (0, [], case), output


def test_the_marker_records_a_tests_own_file_and_never_falls_back_to_the_network(project, tmp_path, ledger):
    (tmp_path / "test_hello.py").write_text(
        "import app, pytest\n"
        "@pytest.mark.playback\n"
        "@pytest.mark.parametrize('name', ['a/b', 'a b'])\n"
        "def test_hello(name): assert app.handle('Hello ' + name).startswith('Hi') and app.handle('Bye')\n"
    )
    status, output = project("-m", "pytest")
    assert (status, ledger.requests) == (1, []) and "2 failed" in output and "--eventbus-record" in output, output
    assert project("-m", "pytest", "--eventbus-record")[0] == 0
    files = list((tmp_path / "runs" / "test_hello").iterdir())
    assert (len(files), ledger.calls) == (2, 4) and not any("bo@" in file.read_text() for file in files)
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["eventbus.testing"]')
    status, output = project("-m", "pytest", "--strict-markers", "-W", "error")
    assert (status, ledger.calls) == (0, 4), output


def test_a_suite_that_does_not_use_the_plugin_imports_no_eventbus(project, tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other(request, pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('eventbus.testing') and 'eventbus' not in sys.modules\n"
        "    assert sorted(request.fixturenames) == ['pytestconfig', 'request']\n"
    )
    status, output = project("-m", "pytest")
    assert status == 0, output


FIXTURES = """
import app, contextlib, os, pytest

pytestmark = pytest.mark.playback


@pytest.fixture
def greeting():
    yield app.handle("Hello")
    app.handle("Bye")


def test_greeting(greeting):
    assert greeting.startswith("Hi")
    if "SWALLOW" in os.environ:
        with contextlib.suppress(Exception):
            app.handle("Something new")


def test_more(greeting):
    if "SWALLOW" not in os.environ:
        app.handle("More")
"""


def test_the_marker_covers_a_tests_own_fixtures(project, tmp_path, ledger):
    (tmp_path / "test_fixtures.py").write_text(FIXTURES)
    _, output = project("-m", "pytest")
    assert "2 errors" in output and "--eventbus-record" in output and ledger.calls == 0, output
    for flags in (["--eventbus-record"], []):
        status, output = project("-m", "pytest", *flags)
        assert (status, ledger.calls) == (0, 5), output
    _, output = project("-m", "pytest", SWALLOW="1")
    assert "1 failed, 1 passed, 1 error" in output and "1 recorded answer unused" in output, output


ASYNC_TESTS = """
import app, pytest, unittest

pytestmark = pytest.mark.playback


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def started_before_the_block():
    yield


@pytest.mark.anyio
async def test_anyio(started_before_the_block, recorded_events):
    assert app.handle("Hello").startswith("Hi") and recorded_events


class TestUnit(unittest.IsolatedAsyncioTestCase):
    async def test_unit(self):
        assert app.handle("Hello").startswith("Hi")
"""
FAILING_TESTS = """
import app, eventbus, pytest, unittest

pytestmark = pytest.mark.playback


class TestUnit(unittest.TestCase):
    def test_unit(self):
        assert not app.handle("Hello")


def test_a_call_that_the_file_would_lack():
    eventbus.detach(app.handle)("Hello")
"""


def test_the_marker_reaches_an_async_test_whose_context_is_older_than_the_block(project, tmp_path, ledger):
    (tmp_path / "test_async.py").write_text(ASYNC_TESTS)
    for flags in (["--eventbus-record"], []):
        status, output = project("-m", "pytest", "-p", "anyio", *flags)
        assert (status, ledger.calls) == (0, 2) and "2 passed" in output, output


def test_a_test_that_fails_in_any_way_records_no_file(project, tmp_path):
    (tmp_path / "test_failing.py").write_text(FAILING_TESTS)
    _, output = project("-m", "pytest", "--eventbus-record")
    assert "2 failed" in output and list((tmp_path / "runs" / "test_failing").iterdir()) == [], output
