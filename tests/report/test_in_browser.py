from dataclasses import replace
from itertools import count

import pytest
from selenium.webdriver.support.select import Select

from grimp_ops.report import ReportInput, StepStatus, render_report
from grimp_ops.validate import CheckResult, ValidationResult
from tests.report.browser import resize_viewport, start_chromium


@pytest.fixture(scope="module")
def browser():
    with start_chromium() as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens a report, and returns a function from a CSS selector to the visible text of each match."""
    numbers = count()

    def open_page(report_input, width=1280):
        path = tmp_path / f"{next(numbers)}.html"
        path.write_text(render_report(report_input), encoding="utf-8")
        resize_viewport(browser, width, 800)
        browser.get(path.as_uri())
        script = "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility())"
        return lambda selector: browser.execute_script(script + ".map(e => e.innerText)", selector)

    return open_page


@pytest.mark.parametrize("width", [1280, 360])
def test_render_report_shows_the_result_and_counts_in_the_first_viewport(width, open_report, browser, report_input):
    get_texts = open_report(report_input, width)
    assert get_texts("#verdict h2") == ["Passed and published"]
    assert get_texts("#totals dd:not(.hint)") == ["2", "1", "0", "1", "1"]
    assert browser.execute_script("return document.querySelector('#totals').getBoundingClientRect().bottom") < 800
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width


def test_render_report_shows_the_model_and_the_checks(open_report, browser, report_input, markup):
    get_texts = open_report(report_input)
    amount = next(card for card in get_texts(".cards article") if card.startswith("amount"))
    assert all(part in amount for part in ("0.25", "0.40", "1.00", "the value is only an estimate"))
    assert get_texts("#fds tbody td") == ["declared", "0.310", "7", "2", "does not hold"]
    assert get_texts("#fds li code, #fds li b") == [f"amount = `{markup}` + id", "98%"]
    assert get_texts("#checks .tag") == ["passed"]
    assert f"{markup}\n100%" in get_texts(".cards .weight")
    for selector in (".histogram .filled", ".histogram .observed", ".pair .filled", ".curve polyline"):
        assert browser.find_element("css selector", selector).size["height"] > 0


def test_render_report_escapes_user_text_and_fetches_nothing(open_report, browser, report_input, markup):
    browser.get_log("browser")
    get_texts = open_report(report_input)
    assert markup + "4242" in get_texts("#changes code")
    assert browser.execute_script("return [window.ran, document.images.length, document.scripts.length]") == [
        None,
        0,
        1,
    ]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_search_filters_the_ledger_rows(open_report, browser, report_input):
    get_texts = open_report(report_input)
    assert len(get_texts("#changes tbody tr")) == 5
    browser.find_element("id", "search").send_keys("AMOUNT 4242")
    assert get_texts("#changes tbody th") == ["amount", "amount"]
    Select(browser.find_element("id", "action")).select_by_value("left_empty")
    assert ["wide interval" in row for row in get_texts("#changes tbody tr")] == [True]
    assert get_texts("#shown") == ["1 of 5"]


def test_render_report_shows_failed_and_unfinished_runs(open_report, report_input, markup):
    failed = ValidationResult(
        checks=[CheckResult(name="amount_between", passed=False, built_in=False, detail="3 too large")]
    )
    (banner,) = open_report(replace(report_input, validation_result=failed, published_target=None, error="Failed."))(
        "#verdict"
    )
    assert "Validation failed" in banner and "3 too large" in banner

    get_texts = open_report(
        ReportInput(steps=[StepStatus("extract", "failed"), StepStatus("detect", "waiting")], error=markup)
    )
    assert get_texts("#verdict h2, #verdict p, #totals") == ["The run failed at extract", markup]
    assert open_report(ReportInput())("#verdict h2") == ["Not validated yet"]
    assert open_report(replace(report_input, published_target=None))("#verdict h2") == ["Passed, not published"]
