import json
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainconform.harness.loading import BackendInfo
from trainconform.report import catalog, json_report, junit
from trainconform.result import Outcome, Report, Result
from trainconform.spec import ALL_CLAUSES
from verdicts import TESTS, run_report

BACKEND = BackendInfo("mine", "1.0", "cpu", paddle_conventions=False, fork_safe=True, known_deviations=None)
KNOWN = {"reason": "Why.", "versions": "*", "package": "", "link": ""}


def result(outcome, **fields):
    return Result("state.round-trip", "core", Outcome(outcome), **fields)


def report(*results):
    return Report(BACKEND, list(results), 1.0)


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [
        ("pass known unsupported not-run", 0),
        ("pass violation", 1),
        ("pass crash", 1),
        ("timeout", 1),
        ("violation error", 2),
        ("unsupported not-run", 2),
    ],
)
def test_exit_status(outcomes, status):
    assert report(*map(result, outcomes.split())).exit_status == status


def test_junit_shows_only_a_pass_as_a_pass():
    results = [
        *(result(outcome, known=KNOWN) for outcome in Outcome),
        result("pass", stale=True, known=KNOWN),
    ]
    suite = ElementTree.fromstring(junit.render(report(*results)).encode()).find("testsuite")
    shown = [[(child.tag, child.get("type")) for child in case] for case in suite.iter("testcase")]
    assert shown == [
        [],
        [("failure", "violation")],
        *([("skipped", outcome)] for outcome in ("known", "unsupported", "not-run")),
        *([("error", outcome)] for outcome in ("crash", "timeout", "error")),
        [("failure", "stale")],
    ]
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["9", "2", "3", "3"]


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters()))
def test_any_text_from_a_backend_gives_valid_reports(text):
    odd = report(result("error", message=text, output=text))
    assert ElementTree.fromstring(junit.render(odd).encode()).find(".//error") is not None
    assert json.loads(json_report.render(odd).encode())["results"][0]["outcome"] == "error"


def test_a_backends_text_stays_text(tmp_path):
    done, results = run_report("broken:RaisesMarkup", tmp_path, "--select", "state.wrapper-round-trip")
    assert r"[bold]x[/] <a>&\x1b[2J\x00 \udcff é" in done.stdout
    assert "[bold]x[/] <a>&\x1b[2J\x00" in results["state.wrapper-round-trip"]["message"]


def test_a_report_has_all_that_format_1_has(tmp_path):
    sample = json.loads((TESTS / "suite" / "samples" / "report-1.json").read_text())
    run_report("faulty:DeletesOneAtATime", tmp_path, "--select", "snapshot.limit-lowered")
    today = json.loads((tmp_path / "report.json").read_text())
    assert sample.keys() <= today.keys()
    assert (today["format"], today["backend"] | sample["backend"]) == (1, today["backend"])
    stored, fresh = (Result.from_dict(each["results"][0] | {"seconds": 0}) for each in (sample, today))
    assert stored == fresh


def test_the_spec_page_is_current():
    page = (TESTS.parent / "docs" / "spec.md").read_text()
    assert page == catalog.spec_page(), "run: python -m trainconform.report.catalog > docs/spec.md"


def test_no_clause_id_is_ever_dropped_or_changes_its_level():
    released = dict(
        line.split() for line in (TESTS / "suite" / "samples" / "clause-ids.txt").read_text().splitlines()
    )
    assert released == {clause.id: clause.level for clause in ALL_CLAUSES.values()}
