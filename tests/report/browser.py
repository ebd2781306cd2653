"""Headless Chromium without network access."""

import shutil
from contextlib import contextmanager

from selenium import webdriver

from tests.support.servers import require_program

_FLAGS = [
    "--headless=new",
    "--no-sandbox",  # CI runs as root
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def start_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = str(require_program(shutil.which("chromium"), "chromium"))
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS:
        options.add_argument(flag)
    service = webdriver.ChromeService(str(require_program(shutil.which("chromedriver"), "chromium-driver")))
    with webdriver.Chrome(options, service) as browser:
        yield browser


def resize_viewport(browser, width, height):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
