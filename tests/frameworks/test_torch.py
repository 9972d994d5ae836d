import numpy as np
import pytest

from trainconform.backend.part import AdapterError
from verdicts import judge_all, trainconform

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("backend", "clause", "outcome", "words"),
    [
        ("ChecksShards", "parallel.sharded-equals-replicated", "pass", ""),
        ("ShardsUnused", "parallel.unused-parameters", "pass", ""),
        ("LoadsNoMoments", "parallel.sharded-round-trip", "violation", "step 4, weights"),
        ("NeverReduces", "parallel.equals-one-process", "violation", "step 1, gradients"),
    ],
)
def test_the_passes_on_ranks_rest_on_what_torch_does(backend, clause, outcome, words):
    (result,) = judge_all(f"frameworks.altered_torch:{backend}", clause)
    assert result.outcome == outcome, result.message
    assert words in result.message
    assert "refuses" not in " ".join(result.notes)


def test_a_tensor_on_the_host_is_never_graded_as_a_gpus():
    from trainconform.adapters.torch import TorchBackend

    cpu, cuda = TorchBackend("cpu"), TorchBackend("cuda")
    on_the_host = cpu.tensor().tensor(np.ones(2, np.float32))
    for part in (cuda.state(), cuda.tensor(), cuda.loader()):
        with pytest.raises(AdapterError, match="the run is on cuda"):
            part.array(on_the_host)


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
