import pytest

from benchmarks.browser import chromium


@pytest.fixture
def open_page():
    """Opens pages, which must raise no error, and ask for nothing from elsewhere."""
    trouble = []
    with chromium() as browser:

        def open_page(url):
            page = browser.new_page()
            own = (url.rpartition("/")[0], "blob:", "data:")
            page.on("pageerror", lambda error: trouble.append(str(error)))
            page.on("request", lambda one: one.url.startswith(own) or trouble.append(one.url))
            page.goto(url)
            return page

        yield open_page
    assert not trouble
