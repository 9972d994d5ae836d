import subprocess
import sys

import pytest

from shipped import assert_declared
from trainconform.clauses import CLAUSES
from verdicts import UNMEASURED, judge_all, other_than, run_report

pytestmark = pytest.mark.paddle

NOT_OFFERED = {"snapshot.keeps-best", "snapshot.async-isolated", "resume.loader-state", "resume.accumulation"}
NOT_OFFERED |= {"resume.log-history", "tensor.async-copy", "text.pre-split", "text.padding"}
NOT_OFFERED |= {"parallel.sharded-equals-replicated", "parallel.sharded-round-trip", "parallel.reshard"}
NOT_OFFERED |= {"precision.small-updates"}
NOT_OFFERED |= {"parallel.minimize-refused", "parallel.hang-ends-job"}
ON_RANKS = [clause for clause in CLAUSES if clause.startswith("parallel.")]


def has_private_network():
    probe = "from trainconform.harness.network import *; go_private(); raise SystemExit(not is_private())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def test_paddle_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("paddle", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    listed = {clause: "known" for clause, result in results.items() if result["known"]}
    unrun = [] if has_private_network() else ON_RANKS
    unmeasured = dict.fromkeys(NOT_OFFERED, "unsupported") | dict.fromkeys(unrun, "not-run") | UNMEASURED
    assert other_than("pass", results) == listed | unmeasured
    for clause, words in {
        "snapshot.spares-other-files": "snapshot_iter_2.pdz was deleted",
        "snapshot.moved-folder": "ValueError",
        "monitor.handler-error": "it hung",
        "autotune.enable-alone": "no sign of it",
        "modes.no-grad": "none does",
        "graph.unused-input-refused": "ValueError: The feed_var create by: 'pd_op.data'",
    }.items():
        assert words in results[clause]["actual"]
    assert "Executor.run" in results["graph.not-a-program-refused"]["scenario"], "the other calls refuse"
    for clause in ("state.buffers", "snapshot.holds-its-step", "resume.optimizer"):
        assert "modes tried: eager, graph" in results[clause]["notes"]
    assert_declared(results, {"unique_name.guard()": ["state.optimizer-round-trip"]})


def test_a_finding_on_the_trainer_names_paddlespeech():
    for result in judge_all("paddle", "snapshot.limit-lowered", "trainer.trigger-interval"):
        assert result.reason.startswith("In PaddleSpeech, not in Paddle itself")
        assert "PaddleSpeech's" in result.glue[0]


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


def test_without_a_private_network_no_rank_starts(tmp_path, monkeypatch):
    (tmp_path / "open_machine.py").write_text(
        "from trainconform.adapters.paddle import PaddleBackend, Parallel\n"
        "from trainconform.harness import network\n"
        "network.is_private = lambda: False\n"
        "Parallel.join = Parallel.launch_command = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for result in judge_all("open_machine:PaddleBackend", *ON_RANKS):
        assert result.outcome == "not-run"
        assert "private network" in result.message


def test_without_paddlespeech_the_trainers_clauses_are_not_run(tmp_path, monkeypatch):
    (tmp_path / "timer.py").write_text("raise ModuleNotFoundError(name='timer')")
    monkeypatch.syspath_prepend(tmp_path)
    trainer, state = judge_all("paddle", "snapshot.moved-folder", "state.round-trip")
    assert (trainer.outcome, state.outcome) == ("not-run", "pass")
    assert "pip install --no-deps paddlespeech" in trainer.message
