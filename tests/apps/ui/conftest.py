import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium")
    if not executable_path:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=executable_path, args=flags)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL in a new browser context. A script error on the page fails the test."""
    script_errors = []

    def open_url(url, **context_options):
        page = browser.new_context(**context_options).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: script_errors.append(error))
        page.goto(url)
        return page

    yield open_url
    for context in browser.contexts:
        context.close()
    assert script_errors == []
