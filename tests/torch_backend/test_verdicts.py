import pytest

from shipped import assert_declared
from verdicts import judge_all, other_than, run_report, trainconform

pytestmark = pytest.mark.torch

PASSED = {
    "state": "round-trip file-round-trip load-copies buffers tied-weights wrapper-round-trip parameter-list "
    "replaced-parameter mismatch-reported optimizer-round-trip optimizer-mismatch-reported",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness ranks-partition worker-error "
    "worker-death kept-batches no-leftovers",
    "resume": "loader-state",
    "parallel": "ranks-start-equal equals-one-process unused-parameters sharded-equals-replicated "
    "sharded-round-trip reshard rank-failure-ends-job hang-ends-job",
    "modes": "same-results train-eval custom-op fresh-randomness operator-outputs bad-arguments no-grad "
    "sees-new-state sees-python-state",
    "graph": "export-round-trip",
    "tensor": "fill",
}
KNOWN = {
    "state.crosses-modes": "_orig_mod.dense0.weight",
    "state.moments-follow-parameters": "weights after 6 steps",
    "precision.small-updates": "actual: 0",
    "state.rejected-load-changes-nothing": "weights after the load raised RuntimeError",
    "loader.own-generator": "expected 24; actual: 4",
    "loader.draws-ignore-workers": "sample 0's draws from random",
    "loader.stream-not-duplicated": "[0, 0, 1, 1, ",
    "loader.no-short-epoch": "a quiet end after the samples [0, 1, 2, 3]",
}


def test_torch_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("torch", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    passed = {f"{area}.{name}": "pass" for area, names in PASSED.items() for name in names.split()}
    assert other_than("unsupported", results) == passed | dict.fromkeys(KNOWN, "known")
    for clause, words in KNOWN.items():
        assert words in results[clause]["message"]
    assert_declared(
        results,
        {
            "model.compile()": ["state.crosses-modes"],
            "get_optimizer_state_dict on a ModuleDict": ["state.moments-follow-parameters"],
        },
    )
    assert not results["parallel.unused-parameters"]["notes"], "it trains them, and does not just refuse"
    assert "modes tried: eager, graph" in results["state.optimizer-round-trip"]["notes"]
    assert "stage 2" in " ".join(results["parallel.sharded-equals-replicated"]["notes"])


def test_without_torchdata_only_saved_state_is_not_run(tmp_path, monkeypatch):
    (tmp_path / "torchdata.py").write_text("raise ModuleNotFoundError(name='torchdata')")
    monkeypatch.syspath_prepend(tmp_path)
    saved, plain = judge_all("torch", "resume.loader-state", "loader.reshuffles")
    assert (saved.outcome, plain.outcome) == ("not-run", "pass")
    assert 'pip install ".[torch]"' in saved.message


def test_without_a_gpu_nothing_runs_on_cuda(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = trainconform("run", "torch", "--device", "cuda")
    assert done.returncode == 2
    assert "the backend cannot run on cuda here: torch " in done.stderr
