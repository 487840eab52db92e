import collections
import compileall
import contextlib
import gc
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from eventbus import events_dropped, listener_failed
from eventbus._spans.conversation import spanned_tools
from eventbus._spend.stores.ledger import flush_all
from eventbus._support.patches import default_observing
from tests.ledger import Ledger
from tests.offline import go_offline
from tests.redis_server import RedisServer

# Otherwise the first test with a limit would turn every library on for the rest. That default has processes of its own.
default_observing.is_decided = True
HERE = Path(__file__).parent

go_offline()
# Each new HTTP client would parse every public authority's certificate, though tests reach only loopback.
os.environ["SSL_CERT_FILE"] = AUTHORITIES = str(HERE / "unused-authority.pem")
with contextlib.suppress(ModuleNotFoundError):
    import certifi

    certifi.where = lambda: AUTHORITIES  # Some clients ignore the environment.
# A background job starts with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    # Where Python writes no bytecode by itself, each interpreter that a test starts would compile the package anew.
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(HERE.parent / "eventbus", quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports large libraries, whose objects the garbage collector would scan again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """Hides what is already loaded from the garbage collector, so that `gc.collect()` in a test is quick."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _only_this_modules_traced_tools(request):
    """A traced tool speaks for its name in the whole process, so one test's must not speak in another."""
    before = dict(spanned_tools)
    for name, tool in before.items():
        module = getattr(tool, "__module__", "").rpartition(".")[2]
        if module.startswith("test_") and module != request.module.__name__.rpartition(".")[2]:
            del spanned_tools[name]
    yield
    for name, tool in dict(spanned_tools).items():
        if "<" in getattr(tool, "__qualname__", "<"):  # a local function, or an MCP session
            del spanned_tools[name]
    spanned_tools.update(before)


def pytest_terminal_summary(terminalreporter):
    """Gives one line to the missing libraries and one to each other reason to skip. `-rs` lists every place."""
    reasons = [report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())]
    modules = {reason: found[1] for reason in reasons if (found := re.match(r"could not import '(.+?)'", reason))}
    missing = "not installed: " + ", ".join(sorted(set(modules.values())))
    counts = collections.Counter(missing if reason in modules else reason for reason in reasons)
    for reason, count in counts.most_common():
        terminalreporter.write_line(f"{count:5} skipped, {reason}", yellow=True)


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("EVENTBUS_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"no test may skip when EVENTBUS_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture
def failures():
    """The exceptions sent on listener_failed."""
    seen = []
    with listener_failed.connected_to(lambda listener, exception, **details: seen.append(exception)):
        yield seen


@pytest.fixture
def drops():
    """The (count, reason) pairs sent on events_dropped."""
    seen = []
    with events_dropped.connected_to(lambda listener, count, reason: seen.append((count, reason))):
        yield seen


@pytest.fixture
def llm_url():
    """The root URL of a llama.cpp server on loopback."""
    return os.environ.get("EVENTBUS_TEST_LLM_URL") or pytest.skip("EVENTBUS_TEST_LLM_URL names no model server")


@pytest.fixture
def ledger():
    """A scripted model server. Set its `script`."""
    with Ledger() as server:
        yield server


@pytest.fixture
def redis_server(tmp_path):
    """A real Redis of this test's own, on a free loopback port."""
    pytest.importorskip("redis")
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on the path")
    with RedisServer(tmp_path) as server:
        yield server
        flush_all()  # spend that was left unwritten would be reported as a failure during a later test


@pytest.fixture
def eager_threads():
    """Makes threads switch often enough to expose a missing lock."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
