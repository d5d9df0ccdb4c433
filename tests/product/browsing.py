"""Real Chromium on a node's dashboard, watched for anything that a page must never do."""

import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 60_000
_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextlib.contextmanager
def chromium():
    path = os.environ.get("POTLUCK_TEST_BROWSER") or next(
        filter(None, map(shutil.which, _NAMES)), None
    )
    if path is None:
        pytest.skip("Needs Chromium on PATH, or its path in POTLUCK_TEST_BROWSER.")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


class Visitor:
    """One browser profile. Its tabs share their storage and cookies."""

    def __init__(self, browser):
        self.context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        self.context.set_default_timeout(TIMEOUT_MS)
        self.requests = []
        self._origins = set()
        self._errors = []
        self._may_fail = []
        self.context.on("request", lambda request: self.requests.append(request))
        self.context.on("weberror", lambda error: self._errors.append((str(error.error), "")))
        self.context.on("console", self._logged)

    def open(self, node, tab=""):
        self._origins.add(f"{node.url}/")
        page = self.context.new_page()
        page.goto(f"{node.url}/{tab}")
        return page

    def expects_refusals(self, url_pattern):
        """Chromium logs an error for each request that fails, even if the page copes."""
        self._may_fail.append(url_pattern)

    def leave(self):
        self.context.close()
        urls = {request.url.removeprefix("blob:") for request in self.requests}
        strays = [url for url in urls if not url.startswith(tuple(self._origins))]
        errors = [error for error in self._errors if not self._expected(*error)]
        assert not strays + errors, strays + errors

    def _logged(self, message):
        if message.type == "error":
            self._errors.append((message.text, message.location["url"]))

    def _expected(self, text, url):
        refusal = text.startswith("Failed to load resource")
        return refusal and any(re.search(pattern, url) for pattern in self._may_fail)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
