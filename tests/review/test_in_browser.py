import subprocess
import sys
from contextlib import contextmanager

import pandas as pd
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from tests.report.browser import resize_viewport, start_chromium
from tests.support.reviews import MARKUP
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as browser:
        yield browser


class Page:
    def __init__(self, browser):
        self.browser = browser

    def wait_for_idle(self):
        wait_until(lambda: self.browser.execute_script("return !document.body.classList.contains('is-busy')"))

    def read_text(self, selector):
        self.wait_for_idle()
        return self.browser.find_element("css selector", selector).text

    def press_keys(self, *keys):
        for key in keys:
            self.wait_for_idle()
            ActionChains(self.browser).send_keys(key).perform()

    def click_element(self, selector, text=""):
        self.wait_for_idle()
        next(
            element for element in self.browser.find_elements("css selector", selector) if text in element.text
        ).click()


@contextmanager
def open_page(browser, spec_path, width):
    command = [sys.executable, "-m", "grimp_ops", "review", str(spec_path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            resize_viewport(browser, width, 800)
            browser.get(server.stdout.readline().split()[-1])
            yield Page(browser), server
        finally:
            server.terminate()


def test_review_page_decides_skips_and_undoes_by_key(browser, spec_path):
    def read_decisions():
        page.wait_for_idle()
        return pd.read_csv(spec_path.parent / "out/clean.decisions.csv").set_index("id")["value"].to_dict()

    with open_page(browser, spec_path, 1280) as (page, _):
        page.click_element("#groups button", "Housten → Houston\n3 cells")
        assert "other rows with the same zip" in page.read_text("#evidence-title")
        page.press_keys("r")
        assert read_decisions() == {0: "Housten", 3: "Housten", 6: "Housten"}
        assert page.read_text("#effect") == "The next run changes 3 cells (3 in city)."
        assert "Housten" not in page.read_text("#groups")
        page.press_keys("u")
        assert read_decisions() == {}
        page.press_keys(Keys.RIGHT, "s", "e", "Conroe", Keys.ENTER, Keys.LEFT, "a")
        assert read_decisions() == {3: "Conroe", 6: "Houston"}
        page.click_element("#groups button", MARKUP)
        assert MARKUP in page.read_text("#evidence")
        Select(browser.find_element("id", "column")).select_by_value("age")
        page.wait_for_idle()
        Select(browser.find_element("id", "action")).select_by_value("repaired")
        assert page.read_text("#empty-title") == "No cells match these filters"
        page.click_element("#tab-decisions")
        page.click_element("#decisions button")
        assert read_decisions() == {3: "Conroe"}
        assert browser.execute_script("return window.ran") is None
        assert browser.get_log("browser") == []


def test_review_page_fits_a_phone_and_shows_its_empty_and_error_states(browser, spec_path):
    with open_page(browser, spec_path, 390) as (page, server):
        page.click_element("#groups button", "age")
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
        page.click_element("#edit")
        page.press_keys("old", Keys.ENTER)
        assert "does not fit" in page.read_text("#editor-error")
        page.click_element("#cancel")
        for _ in browser.find_elements("css selector", "#groups li"):
            page.click_element("#reject")
        assert page.read_text("#empty-title") == "Nothing left to review"
        (spec_path.parent / ".grimp").rename(spec_path.parent / "moved")
        browser.refresh()
        assert page.read_text("#empty-title") == "There is no run yet"
        server.terminate()
        server.wait()
        browser.execute_script("document.getElementById('retry').click()")
        assert "The server does not answer" in page.read_text("#error")
