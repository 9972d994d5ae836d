from pathlib import Path

import numpy as np
import pytest

from trainconform.backend.part import AdapterError
from verdicts import judge_all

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
def test_the_passes_on_ranks_rest_on_what_torch_does(backend, clause, outcome, words, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    (result,) = judge_all(f"altered:{backend}", clause)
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
