import shutil

import pytest


@pytest.fixture(scope="session")
def browser():
    """The system's Chromium, or else Playwright's own. `make test` installs one."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """Open a page offline. It must ask for nothing, log nothing, and fit a phone and a desk."""
    context = browser.new_context(offline=True)

    def open_page(path):
        page, events = context.new_page(), []
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.as_uri())
        assert [event for event in events if not event.startswith("data:")] == [path.as_uri()]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        links = "[...document.links].every(link => document.getElementById(link.hash.slice(1)))"
        assert page.evaluate(links)
        for width in (375, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        clipped = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
        assert page.locator(".wide").evaluate_all(clipped) == 0
        return page

    yield open_page
    context.close()
