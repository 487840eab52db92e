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


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def view(browser, tmp_path):
    """Opens a recording's page. Fails the test on any script error, blocked resource or second request."""
    page = browser.new_page(viewport={"width": 1300, "height": 700}, color_scheme="light", offline=True)
    output, problems, requests = tmp_path / "page.html", [], set()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: requests.add(request.url))

    def open_page(*arguments):
        assert eventbus("view", *arguments, "-o", output).code == 0
        page.goto(output.as_uri())
        return page

    yield open_page
    page.close()
    assert (problems, requests) == ([], {output.as_uri()})


@pytest.fixture
def page(view, path):
    with recording(path, UNMASKED):
        good_run()
        failing_run()
    return view(path, "--price", "gpt-4o=2,10")
