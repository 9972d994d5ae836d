import shutil

import pytest

from verdicts import trainconform

SCREENS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 640}}


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"])), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=SCREENS)
def tab(request, browser):
    """An empty tab, whose pages must fetch nothing, raise nothing and run no text of a report."""
    permissions = ["clipboard-read", "clipboard-write"]
    context = browser.new_context(viewport=SCREENS[request.param], offline=True, permissions=permissions)
    page, fetched, complaints = context.new_page(), [], []
    page.on("request", lambda request: request.is_navigation_request() or fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    yield page
    assert (fetched, complaints) == ([], [])
    assert page.title().startswith("trainconform")
    context.close()


@pytest.fixture(scope="session")
def page_of(tmp_path_factory):
    """Gives the address of the page that `report` writes for these files."""

    def page_of(*reports):
        path = tmp_path_factory.mktemp("page") / "page.html"
        done = trainconform("report", *reports, "--html", path)
        assert done.returncode == 0, done.stderr
        return path.as_uri()

    return page_of
