import pytest
from mlp import problem, reference_steps

import trainref
from reference.core.test_transformer import Run


@pytest.mark.parametrize("hidden", [10, 1024])
def test_adam_step(benchmark, framework, hidden):
    benchmark.group = f"Adam step, MLP 784-{hidden}-10, batch 64"
    steps = reference_steps(*problem(hidden), api=framework)
    assert steps(3).numpy() == pytest.approx(reference_steps(*problem(hidden))(3).numpy(), rel=1e-3)
    benchmark.pedantic(steps, [1], rounds=200, warmup_rounds=10)


@pytest.mark.parametrize("hidden", [10, 1024])
def test_adam_step_in_graph_mode(benchmark, hidden):
    benchmark.group = f"Adam step, MLP 784-{hidden}-10, batch 64"
    steps = reference_steps(*problem(hidden), lambda model, _: trainref.jit.to_static(model))
    assert steps(3).item() == reference_steps(*problem(hidden))(3).item()
    benchmark.pedantic(steps, [1], rounds=200, warmup_rounds=10)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_transformer_step(benchmark, mode):
    benchmark.group = "AdamW step, one transformer block of width 32"
    run = Run(0)
    if mode == "graph":
        trainref.jit.to_static(run.model)
    benchmark.pedantic(run.train, [1], rounds=200, warmup_rounds=10)
