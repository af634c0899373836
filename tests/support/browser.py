import os
import shutil
from contextlib import contextmanager

import pytest

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def opened(path, **options):
    """The page in headless Chromium. It must ask for nothing but itself, and raise no error."""
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        assert not os.environ.get("CI"), "CI needs Chromium"
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_QUIET) as browser:
        page, trouble = browser.new_page(offline=True, **options), []
        page.on("request", lambda request: request.url.startswith("file:") or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.goto(path.resolve().as_uri())
        yield page
        assert trouble == []
