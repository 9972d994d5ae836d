"""The page in a real browser."""

import json
import shutil

import pytest

from verdicts import run_report, trainconform

pytestmark = pytest.mark.browser

MARKUP = (
    "</template></title><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    selection = [
        "--select",
        "resume.exact",
        "--select",
        "state.round-trip",
        "--select",
        "state.live-view",
    ]
    _, results = run_report("faulty:RestartsTheEpoch", folder, *selection, "--html", folder / "own.html")
    assert results["resume.exact"]["outcome"] == "violation"
    assert "<svg" in (folder / "own.html").read_text()
    known = {"reason": MARKUP, "link": "javascript:alert(1)", "cure": MARKUP, "disclaimed": True}
    texts = dict.fromkeys(["subject", "expected", "actual", "rerun", "output"], MARKUP)
    hostile = {
        "format": 1,
        "backend": {"name": MARKUP, "version": MARKUP, "device": "cpu", "options": [MARKUP]},
        "results": [
            {"clause": "state.round-trip", "level": "core", "outcome": "known", "known": known, **texts},
            {"clause": f"later.{MARKUP}", "level": MARKUP, "outcome": "not-run", "message": "\ud800\x1b[31m"},
        ],
    }
    (folder / "hostile.json").write_text(json.dumps(hostile))
    done = trainconform("report", "report.json", "hostile.json", "--html", "matrix.html", cwd=folder)
    assert done.returncode == 0, done.stderr
    return (folder / "matrix.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"])), None)
    if path is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(params=[(1280, 800), (360, 640)], ids=["desktop", "phone"])
def page(request, browser, address):
    width, height = request.param
    context = browser.new_context(viewport={"width": width, "height": height}, offline=True)
    page, requests, complaints = context.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.goto(address)
    yield page
    assert (requests, complaints) == ([address], [])
    assert page.title().startswith("trainconform")
    context.close()


def shown(page):
    return [row.split()[0] for row in page.locator("th[scope=row]:visible").all_inner_texts()]


def test_filters(page):
    assert shown(page)[:3] == ["round-trip", "live-view", "exact"]
    page.get_by_label("core", exact=True).uncheck()
    assert shown(page)[:2] == ["live-view", "exact"]
    for outcome in ("unsupported", "not-run"):
        page.get_by_label(outcome).uncheck()
    assert shown(page) == ["exact"]
    assert page.locator("tr.area:visible").all_inner_texts() == ["resume"]
    assert page.locator("output").inner_text() == "1 of 4 clauses"


def test_a_cell_opens_to_its_evidence_and_its_plot(page):
    page.get_by_role("button", name="violation").press("Enter")
    dialog = page.get_by_role("dialog")
    for words in ("expected", "actual", "--select resume.exact", "versions"):
        assert words in dialog.inner_text()
    assert dialog.locator("svg .resumed path").bounding_box()["width"] > 50
    assert dialog.evaluate("element => element.scrollWidth <= element.clientWidth")
    page.get_by_role("button", name="Close").click()
    assert not dialog.is_visible()


def test_a_backends_text_stays_text(page):
    page.get_by_role("button", name="known").dispatch_event("click")
    dialog = page.get_by_role("dialog")
    assert dialog.inner_text().count(MARKUP) >= 10
    assert "docs say that it behaves this way" in dialog.inner_text()
    assert (page.locator("img, a").count(), page.locator("script").count()) == (0, 1)


def test_it_reads_without_colour_and_fits_the_window(page):
    for cell in page.locator("td[data-outcome]").all():
        assert cell.get_attribute("data-outcome") in cell.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
