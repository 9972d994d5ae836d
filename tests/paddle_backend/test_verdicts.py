import pytest

from verdicts import UNMEASURED, judge_all, other_than, run_report

pytestmark = pytest.mark.paddle

NOT_OFFERED = {"snapshot.keeps-best", "snapshot.async-isolated", "resume.loader-state", "resume.accumulation"}
NOT_OFFERED |= {"tensor.async-copy"}


def test_paddle_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("paddle", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    listed = {clause: "known" for clause, result in results.items() if result["known"]}
    assert other_than("pass", results) == listed | dict.fromkeys(NOT_OFFERED, "unsupported") | UNMEASURED
    for clause, words in {
        "snapshot.spares-other-files": "snapshot_iter_2.pdz was deleted",
        "snapshot.moved-folder": "ValueError",
        "monitor.handler-error": "it hung",
        "autotune.enable-alone": "no sign of it",
    }.items():
        assert words in results[clause]["actual"]


def test_without_strace_its_crash_verdicts_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done, results = run_report("paddle", tmp_path, "--select", "crash.*")
    assert done.returncode == 0, done.stdout
    assert [clause for clause in results if results[clause]["outcome"] == "not-run"] == [
        "crash.synced-before-delete"
    ]


def test_the_tuners_verdicts_do_not_depend_on_the_core_count(tmp_path, monkeypatch):
    (tmp_path / "large_machine.py").write_text(
        "import os\nfrom trainconform.adapters.paddle import PaddleBackend\nos.cpu_count = lambda: 12\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done, _ = run_report("large_machine:PaddleBackend", tmp_path, "--select", "autotune.*", "-n", 2)
    assert done.returncode == 0, done.stdout


def test_without_paddlespeech_the_trainers_clauses_are_not_run(tmp_path, monkeypatch):
    (tmp_path / "timer.py").write_text("raise ModuleNotFoundError(name='timer')")
    monkeypatch.syspath_prepend(tmp_path)
    trainer, state = judge_all("paddle", "snapshot.moved-folder", "state.round-trip")
    assert (trainer.outcome, state.outcome) == ("not-run", "pass")
    assert "pip install --no-deps paddlespeech==1.5.0" in trainer.message
