"""These tests drive a headless Chromium, with clusters on this machine."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

SCREENSHOTS = Path(__file__).parents[2] / "build/screenshots"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(request):
    """It is photographed as the test leaves it."""
    program = next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
    assert program, "Install Chromium, as with `apt-get install chromium`."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
        page.set_default_timeout(60_000)
        yield page
        page.screenshot(path=SCREENSHOTS / f"{request.node.name}.png")
        browser.close()
