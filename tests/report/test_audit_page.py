"""An audit's page, in a real browser."""

import pytest

from auditing import audited, job, only
from report.looking import copied_by, cut_off, is_in_sight
from report.samples import MARKUP, audit, hostile, result, saved
from trainconform.audit.judge import AUDIT_CLAUSES
from verdicts import TESTS, needs_strace

pytestmark = pytest.mark.browser

FIX = "Rename it:\n    os.replace(temporary, path)"
TIMELINE = "safe   create out/a.tmp\n-      write out/a.tmp (2 calls)\nUNSAFE remove out/two\nlines"
FAULTY = audit(
    "python train.py 'a b'",
    result("audit.synced", "violation", cause="nothing is synced", fix=FIX),
    result("audit.exact-resume", "violation", scenario="killed after save 1", message="the weights differ"),
    result("audit.kill-during-save", "violation", cause="it saves in place", fix=FIX, timeline=TIMELINE),
    result("audit.sigterm", "not-run", message="the job ends too soon"),
)


def fields(section):
    names, texts = (section.locator("dl").first.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, texts, strict=True))


def test_the_first_screen_has_the_verdict_the_command_and_the_worst_problem(tab, tmp_path, page_of):
    tab.goto(page_of(*saved(tmp_path, FAULTY)))
    for words in (
        "Not safe to launch",
        "python train.py 'a b'",
        "1. audit.kill-during-save",
        "it saves in place",
    ):
        assert is_in_sight(tab.get_by_text(words).first), words
    assert (tab.locator("table").count(), cut_off(tab)) == (0, [])
    assert "option" not in tab.locator("body").inner_text()
    assert tab.get_by_text("the job ends too soon").is_visible()


def test_each_problem_has_its_cost_cause_and_fix_worst_first(tab, tmp_path, page_of):
    tab.goto(page_of(*saved(tmp_path, FAULTY)))
    problems = tab.locator(".problem").all()
    clauses = [each.locator("h2").inner_text().split()[1] for each in problems]
    assert clauses == ["audit.kill-during-save", "audit.exact-resume", "audit.synced"]
    kill, inexact, unsynced = found = list(map(fields, problems))
    assert [each["cost"] for each in found] == [AUDIT_CLAUSES[clause].cost for clause in clauses]
    assert kill["cause"] == "it saves in place"
    assert copied_by(problems[0].get_by_role("button", name="Copy the fix")) == FIX
    assert "killed after save 1: the weights differ" in inexact["cause"]
    assert inexact["fix"] == AUDIT_CLAUSES["audit.exact-resume"].cure
    assert unsynced["fix"] == "The same as for audit.kill-during-save."
    operations = problems[0].locator(".timeline li").all()
    assert [" ".join(each.inner_text().split()) for each in operations] == [
        "safe create out/a.tmp",
        "not tried write out/a.tmp (2 calls)",
        "unsafe remove out/two lines",
    ]
    assert len({each.evaluate("li => getComputedStyle(li).borderLeftColor") for each in operations}) == 3
    tab.get_by_role("link", name="synced").click()
    tab.reload()
    assert is_in_sight(problems[2].locator("h2"))


@pytest.mark.parametrize("tab", ["desktop"], indirect=True)
@pytest.mark.parametrize(
    ("report", "verdict"),
    [
        (audit("job"), "✓ Safe to launch"),
        (audit("job", result("audit.synced", "violation")), "✗ Not yet safe to launch"),
        (audit("job", result("audit.synced", "error")), "? Not shown to be safe to launch"),
        (audit("job", result("audit.synced", incomplete=["no strace"])), "? Not shown to be safe to launch"),
        (audit("job", among=["audit.resumes"]), "? Not shown to be safe to launch"),
        (audit("job", result("audit.of-a-later-release", "not-run")), "? Not shown to be safe to launch"),
        (audit("job", result("audit.of-a-later-release", "violation")), "✗ Not safe to launch"),
    ],
)
def test_only_a_whole_clean_audit_is_called_safe(tab, tmp_path, page_of, report, verdict):
    tab.goto(page_of(*saved(tmp_path, report)))
    assert tab.locator("h1").inner_text() == verdict


@pytest.mark.slow
@needs_strace
@pytest.mark.parametrize("tab", ["desktop"], indirect=True)
def test_a_real_audit_and_a_stored_one(tab, tmp_path, page_of):
    audited(tmp_path, job("numpy", "--fault", "in-place"), "--html", "page.html", *only("kill-during-save"))
    tab.goto((tmp_path / "page.html").as_uri())
    assert "selected with --select audit.kill-during-save" in tab.locator("header").inner_text()
    for address in (tab.url, page_of(TESTS / "suite/samples/report-1-audit.json")):
        tab.goto(address)
        assert tab.locator("h1").inner_text() == "✗ Not safe to launch"
        assert "out/checkpoint" in tab.locator("[data-mark=unsafe]").first.inner_text()


def test_a_scripts_text_stays_text(tab, tmp_path, page_of):
    tab.goto(page_of(*saved(tmp_path, hostile(MARKUP, device=""))))
    for summary in tab.locator("details:not([open]) > summary").element_handles():
        summary.click()
    assert tab.locator("body").inner_text().count(MARKUP) > 20
    assert (tab.locator("img, a").count(), tab.locator("script").count(), cut_off(tab)) == (0, 1, [])
