from xml.etree import ElementTree

import pytest

from trainconform.report.json_report import read_report
from verdicts import judge_all, run_report

CLAUSE = "state.round-trip"


@pytest.mark.parametrize("backend", ["Lacking", "LackingAsDocumentedBefore"])
def test_what_an_adapter_lacks_makes_the_run_incomplete(backend):
    (result,) = judge_all(f"suite.declaring:{backend}", CLAUSE)
    assert (result.outcome, result.incomplete) == ("not-run", [result.message])


def test_a_failed_control_is_not_the_machines_doing():
    (result,) = judge_all("faulty:RoundsToHalf", "state.wrapper-round-trip")
    assert (result.outcome, result.incomplete) == ("not-run", [])


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--require-all"], 1)])
def test_the_last_line_says_what_to_install(flags, status, tmp_path):
    junit = tmp_path / "junit.xml"
    done, _ = run_report("suite.declaring:Incomplete", tmp_path, "--select", CLAUSE, "--junit", junit, *flags)
    assert done.returncode == status
    last = done.stdout.splitlines()[-1]
    assert "The run is incomplete" in last
    assert last.endswith("no tracer; apt install tracer")
    assert read_report(tmp_path / "report.json").lacking == ["no tracer; apt install tracer"]
    (case,) = ElementTree.parse(junit).iter("testcase")
    assert [child.tag for child in case] == ["failure" if status else "system-out"]
    assert "apt install tracer" in case[0].text


def test_a_partial_verdict_says_so_on_its_own_line(tmp_path):
    page = tmp_path / "page.html"
    done, results = run_report(
        "suite.declaring:Partial", tmp_path, "--select", CLAUSE, "--require-all", "--html", page
    )
    assert (done.returncode, results[CLAUSE]["partial"]) == (0, "2 of 9 points")
    (line,) = [line for line in done.stdout.splitlines() if line.startswith("pass")]
    assert line.endswith("partial: 2 of 9 points")
    assert "pass<small>partial: 2 of 9 points</small>" in page.read_text()
