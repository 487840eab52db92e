import shutil

import pytest
from playwright.sync_api import sync_playwright

from eventbus import UNMASKED
from tests.cli.commands import eventbus
from tests.recording.runs import failing_run, good_run, recording

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    " --disable-sync"
).split()
WINDOW = {"width": 1300, "height": 700}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture(scope="package")
def tab(browser):
    """A new tab would start a process for each test."""
    return browser.new_page(viewport=WINDOW, color_scheme="light", offline=True)


@pytest.fixture
def view(tab, tmp_path):
    """Opens a recording's page. Fails the test on any script error, blocked resource or second request."""
    output, problems, requests = tmp_path / "page.html", [], set()
    watchers = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: requests.add(request.url),
    }
    for name, watcher in watchers.items():
        tab.on(name, watcher)

    def open_page(*arguments):
        assert eventbus("view", *arguments, "-o", output).code == 0
        tab.goto(output.as_uri())
        return tab

    yield open_page
    tab.evaluate("location.protocol === 'file:' && localStorage.clear()")
    for name, watcher in watchers.items():
        tab.remove_listener(name, watcher)
    tab.emulate_media(color_scheme="light")
    if tab.viewport_size != WINDOW:
        tab.set_viewport_size(WINDOW)
    assert (problems, requests) == ([], {output.as_uri()})


@pytest.fixture
def page(view, path):
    with recording(path, UNMASKED):
        good_run()
        failing_run()
    return view(path, "--price", "gpt-4o=2,10")
