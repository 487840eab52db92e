"""Two passes through the page in a second browser. Playwright cannot drive Debian's Firefox, so this is Selenium."""

import shutil

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from eventbus import UNMASKED, span, tool_span
from eventbus.recording import read_runs
from tests.cli.commands import eventbus
from tests.recording.runs import ask, failing_run, recording


@pytest.fixture(scope="module")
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


class Reader:
    def __init__(self, driver):
        self._driver = driver

    def find(self, selector):
        return self._driver.find_element("css selector", selector)

    def shows(self, selector, text):
        read = "return document.querySelector(arguments[0])?.textContent"
        wait = WebDriverWait(self._driver, 30, poll_frequency=0.05)
        wait.until(lambda driver: driver.execute_script(read, selector) == text, f"{selector}: {text}")

    def press(self, *keys):
        ActionChains(self._driver).send_keys(*keys).perform()


def test_the_overview_the_theme_and_a_notebooks_frame(firefox, path, tmp_path):
    reader = Reader(firefox)
    with recording(path):
        for tenant, model in (("acme", "gpt-4o"), ("globex", "home-made")):
            with span("job", tags=[f"tenant:{tenant}"]):
                ask(model)
    eventbus("view", path, "-o", tmp_path / "page.html", "--price", "gpt-4o=2,10")
    firefox.get((tmp_path / "page.html").as_uri())
    reader.shows("#total", "≥ $0.003")
    reader.press("o", "t")
    assert reader.find(".column .spent i").rect["height"] == pytest.approx(120, abs=1)
    reader.find("[title='List the runs with acme']").click()
    theme = reader.find("html").get_attribute("data-theme")
    firefox.refresh()
    reader.shows("#overview .tile b", "$0.003")
    assert theme and reader.find("html").get_attribute("data-theme") == theme

    (tmp_path / "notebook.html").write_text("<meta charset=utf-8>" + read_runs(path)[1]._repr_html_(), "utf-8")
    firefox.get((tmp_path / "notebook.html").as_uri())
    firefox.switch_to.frame(0)
    reader.shows("#total", "$ ?")
    reader.find("#theme").click()
    reader.find("#open-overview").click()
    reader.shows("#overview .share .name", "home-made")


def test_search_keys_copying_and_the_address(firefox, path, tmp_path):
    reader = Reader(firefox)
    find, shows, press = reader.find, reader.shows, reader.press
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
