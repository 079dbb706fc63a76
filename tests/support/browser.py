"""The system's Chromium, kept off the network."""

import os
import shutil

from selenium import webdriver
from skips import CHROMIUM_NAMES

_FLAGS = """
    --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --disable-dev-shm-usage --no-proxy-server
    """.split()  # noqa: SIM905


def start_browser():
    """With both paths given, Selenium downloads nothing and reports nothing."""
    os.environ |= {"SE_AVOID_STATS": "true", "SE_OFFLINE": "true"}
    options = webdriver.ChromeOptions()
    options.binary_location = next(filter(None, map(shutil.which, CHROMIUM_NAMES)))
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in (*_FLAGS, no_names, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def set_screen(browser, width, height, scheme="light", scale=1):
    metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
