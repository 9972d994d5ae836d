import pytest
from mlp import problem, reference_steps


@pytest.mark.parametrize("hidden", [10, 1024])
def test_adam_step(benchmark, framework, hidden):
    benchmark.group = f"Adam step, MLP 784-{hidden}-10, batch 64"
    steps = reference_steps(*problem(hidden), api=framework)
    assert steps(3).numpy() == pytest.approx(reference_steps(*problem(hidden))(3).numpy(), rel=1e-3)
    benchmark.pedantic(steps, [1], rounds=200, warmup_rounds=10)
