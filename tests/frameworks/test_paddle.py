import pytest

from verdicts import ON_SYNCS, PADDLE_ON_RANKS, judge_all, run_report

pytestmark = pytest.mark.paddle


def test_a_finding_on_the_trainer_names_paddlespeech():
    for result in judge_all("paddle", "snapshot.limit-lowered", "trainer.trigger-interval"):
        assert result.reason.startswith("In PaddleSpeech, not in Paddle itself")
        assert "PaddleSpeech's" in result.glue[0]


def test_without_strace_its_crash_verdicts_are_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done, results = run_report("paddle", tmp_path, "--select", "crash.*")
    assert done.returncode == 0, done.stdout
    assert {clause for clause in results if results[clause]["outcome"] == "not-run"} == set(ON_SYNCS)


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
    for result in judge_all("open_machine:PaddleBackend", *PADDLE_ON_RANKS):
        assert result.outcome == "not-run"
        assert "private network" in result.message


def test_without_paddlespeech_the_trainers_clauses_are_not_run(tmp_path, monkeypatch):
    (tmp_path / "timer.py").write_text("raise ModuleNotFoundError(name='timer')")
    monkeypatch.syspath_prepend(tmp_path)
    trainer, state = judge_all("paddle", "snapshot.moved-folder", "state.round-trip")
    assert (trainer.outcome, state.outcome) == ("not-run", "pass")
    assert "pip install --no-deps paddlespeech" in trainer.message
