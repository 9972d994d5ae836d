"""`run --store`: what it selects, how its reports differ, and which known deviations apply."""

import json
from xml.etree import ElementTree

import pytest

from trainconform import suite
from trainconform.clauses import CLAUSES, RUN_CLAUSES, STORE_CLAUSES
from trainconform.clauses.store.scope import why_not_on_a_store
from trainconform.cli import main
from trainconform.deviations import ClauseDeviations
from trainconform.errors import UsageError
from trainconform.harness.loading import BackendInfo, Graded
from trainconform.harness.verdict import Remarks
from trainconform.known import read_deviations
from trainconform.report import json_report
from trainconform.result import Outcome, Report, Result
from trainconform.scenarios.training.driver import Training
from trainconform.settings import Settings
from verdicts import run_report, trainconform

ENTRY = 'format = 2\n[[deviation]]\nclause = "{}"\nscenario = "*"\nreason = "Why."\nversions = "*"\n{}\n'


def test_store_clauses_are_selected_only_with_a_store():
    assert Settings.checked("reference").clauses == list(CLAUSES)
    assert Settings.checked("reference", store="S3").clauses == [*CLAUSES, *STORE_CLAUSES]
    with pytest.raises(UsageError, match="add `--store s3`"):
        suite("reference", select="store.*")


@pytest.mark.parametrize("store", ["gcs", "s3://my-bucket", ""])
def test_only_a_store_of_our_own_can_be_named(store, capsys):
    assert main(["run", "reference", "--store", store]) == 2
    assert "the stores are s3, seaweedfs" in capsys.readouterr().err


def test_each_clause_that_runs_on_a_store_takes_the_training_driver():
    for clause in RUN_CLAUSES.values():
        if not why_not_on_a_store(clause):
            assert issubclass(clause.check.__annotations__["trainer"], Training), clause.id


def outcome(tmp_path, clause, line, store):
    (path := tmp_path / "known.toml").write_text(ENTRY.format(clause, line))
    backend = BackendInfo(
        "mine", "1", "cpu", store=store, paddle_conventions=False, fork_safe=True, known_deviations=None
    )
    violation = Result(clause, "core", Outcome.VIOLATION, "wrong", scenario="a kill")
    return ClauseDeviations(clause, read_deviations(path), backend).apply(violation, Remarks()).outcome


@pytest.mark.parametrize(
    ("line", "on_disk", "on_store"),
    [
        ("", "known", "violation"),
        ('storage = "s3"', "violation", "known"),
        ('storage = ["disk", "s3"]', "known", "known"),
    ],
)
def test_a_deviation_holds_only_where_it_says(tmp_path, line, on_disk, on_store):
    found = [outcome(tmp_path, "crash.bit-flip", line, store) for store in ("", "s3", "seaweedfs")]
    assert found == [on_disk, on_store, on_store]


def test_a_store_clauses_deviation_need_not_say_so(tmp_path):
    assert outcome(tmp_path, "store.resumes", "", "s3") == "known"


@pytest.mark.parametrize("line", ['storage = "gcs"', "storage = []"])
def test_an_unknown_storage_is_refused(tmp_path, line):
    with pytest.raises(UsageError, match="storage"):
        outcome(tmp_path, "crash.bit-flip", line, "s3")


def report(tmp_path, store):
    results = [Result("crash.bit-flip", "strict", Outcome.PASS)]
    path = tmp_path / f"{store or 'disk'}.json"
    path.write_text(json_report.render(Report(Graded("mine", "1", "cpu", store=store), results)))
    return str(path)


def test_a_disk_runs_report_has_no_store(tmp_path):
    report(tmp_path, "")
    assert "store" not in json.loads((tmp_path / "disk.json").read_text())["backend"]


def test_diff_compares_two_stores_but_not_a_store_with_a_disk(tmp_path, capsys):
    disk, moto, weed = (report(tmp_path, store) for store in ("", "s3", "seaweedfs"))
    assert main(["diff", moto, weed]) == 0
    assert "saving to seaweedfs" in capsys.readouterr().out
    for pair in [(disk, moto), (moto, disk)]:
        assert main(["diff", *pair]) == 2
        assert "a run with --store s3" in capsys.readouterr().err


def test_the_matrix_has_a_column_for_the_store(tmp_path):
    page = tmp_path / "page.html"
    assert main(["report", report(tmp_path, ""), report(tmp_path, "s3"), "--html", str(page)]) == 0
    assert ">mine<small>1</small>" in page.read_text()
    assert "mine, saving to s3<small>1</small>" in page.read_text()


@pytest.mark.slow
@pytest.mark.s3
def test_a_run_names_its_store_and_says_why_clauses_are_left_out(tmp_path):
    chosen = ["store.resumes", "crash.power-cut", "parallel.write-error", "loader.covers-epoch"]
    options = ["--store", "s3", "--junit", tmp_path / "junit.xml", *(f"--select={each}" for each in chosen)]
    done, results = run_report("faulty:TakesTheLastKey", tmp_path, *options)
    assert done.returncode == 1
    assert "TakesTheLastKey 1.0 on cpu, saving to s3" in done.stdout and "The store is moto" in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["backend"]["store"] == "s3"
    assert results["store.resumes"]["rerun"].endswith("--select store.resumes --store s3")
    for clause, why in zip(chosen[1:], ["no fsync", "private network", "not grade checkpoints"], strict=True):
        assert results[clause]["outcome"] == "unsupported" and why in results[clause]["message"]
        assert results[clause]["lacking_in"] == "neither"
    junit = ElementTree.parse(tmp_path / "junit.xml")
    assert junit.find(".//property[@name='backend.store']").get("value") == "s3"
    assert junit.find(".//testcase[@name='store.resumes']").get("classname") == "TakesTheLastKey-s3.store"


@pytest.mark.slow
@pytest.mark.s3
def test_the_printed_entry_excuses_the_violation_on_a_store(tmp_path):
    command = ["run", "faulty:DeletesAndThenCopies", "--store=s3", "--select=crash.never-zero-snapshots"]
    printed = trainconform(*command).stdout
    entry = printed[printed.index("[[deviation]]") :].partition("\n\n")[0]
    (tmp_path / "known.toml").write_text(f"format = 2\n{entry}\n")
    assert trainconform(*command, "--known", tmp_path / "known.toml").returncode == 0


@pytest.mark.slow
@pytest.mark.s3
def test_an_adapter_that_has_not_opted_in_is_not_graded(tmp_path):
    done, results = run_report("plain:PlainBackend", tmp_path, "--store", "s3")
    assert done.returncode == 2
    assert {each["outcome"] for each in results.values()} == {"unsupported"}
    assert "not cover checkpoints on an object store" in results["snapshot.keeps-newest"]["message"]
