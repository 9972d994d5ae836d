import numpy as np
import pytest

import trainref


def make_step(framework, hidden):
    random = np.random.default_rng(0)
    nn = framework.nn
    model = nn.Sequential(nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, 10))
    for parameter in model.parameters():
        parameter.set_value(random.normal(0, 0.05, parameter.shape).astype(np.float32))
    optimizer = framework.optimizer.Adam(parameters=model.parameters())
    inputs = framework.to_tensor(random.random((64, 784), np.float32))
    labels = framework.to_tensor(random.integers(0, 10, 64))

    def step():
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return step


@pytest.mark.parametrize("hidden", [10, 1024])
def test_adam_step(benchmark, framework, hidden):
    benchmark.group = f"Adam step, MLP 784-{hidden}-10, batch 64"
    step, reference_step = make_step(framework, hidden), make_step(trainref, hidden)
    for _ in range(3):
        assert step().numpy() == pytest.approx(reference_step().numpy(), rel=1e-3)
    benchmark.pedantic(step, rounds=200, warmup_rounds=10)
