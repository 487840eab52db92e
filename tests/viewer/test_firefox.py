"""One pass through the page in a second browser. Playwright cannot drive Debian's Firefox, so this is Selenium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from eventbus import UNMASKED, tool_span
from tests.cli.commands import eventbus
from tests.recording.runs import failing_run, recording


@pytest.fixture
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr") or pytest.skip("firefox-esr is not on PATH")
    # Given no driver, Selenium would download one.
    service = webdriver.FirefoxService(shutil.which("geckodriver") or pytest.skip("geckodriver is not on PATH"))
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)
    options.set_preference("network.proxy.type", 0)
    with webdriver.Firefox(options, service) as driver:
        driver.set_window_size(1400, 800)
        yield driver


def test_search_keys_copying_and_the_address(firefox, path, tmp_path):
    def find(selector):
        return firefox.find_element("css selector", selector)

    def shows(selector, text):
        read = "return document.querySelector(arguments[0])?.textContent"
        WebDriverWait(firefox, 30).until(
            lambda _: firefox.execute_script(read, selector) == text, f"{selector}: {text}"
        )

    def press(*keys):
        ActionChains(firefox).send_keys(*keys).perform()

    with recording(path, UNMASKED):
        with tool_span("reader", {"id": 2**63 - 1}) as tool:
            tool.set_result("line\n" * 1000 + "needle")
        failing_run()
    eventbus("view", path, "-o", tmp_path / "page.html", "--masking", "unmasked")
    firefox.get((tmp_path / "page.html").as_uri())
    shows("#details h2", "charge")
    assert find("#spans .bar").rect["width"] == pytest.approx(find("#spans .track").rect["width"], abs=1)
    press(Keys.ARROW_UP)
    shows("#details h2", "payments")

    press("/", "NEEDLE")
    shows("#details mark", "needle")
    firefox.refresh()
    shows("#details mark", "needle")
    assert str(2**63 - 1) in find("#details").text
    find("#details .copy").click()
    shows("#details .copy", "Copied")

    find("#details .text button").send_keys(Keys.ENTER)
    firefox.execute_script("document.getElementById('details').scrollTop = 0")
    press(Keys.PAGE_DOWN)
    WebDriverWait(firefox, 30).until(lambda _: find("#details").get_property("scrollTop") > 0)

    firefox.back()
    shows("#details h2", "payments")
