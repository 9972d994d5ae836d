"""Two runs' sample order and loss, step by step, for the plot beside a resume violation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from trainconform.backend import Array, Arrays
from trainconform.harness.verdict import PlotPoint, Violation
from trainconform.scenarios.training.runs import Run


@contextmanager
def plotting(restart: Run, straight: Run) -> Iterator[None]:
    """A violation in here carries both runs' trajectories."""
    try:
        yield
    except Violation as violation:
        violation.trajectory = {"straight": _trajectory_of(straight), "resumed": _trajectory_of(restart)}
        raise


def _trajectory_of(run: Run) -> list[PlotPoint]:
    dataset = replace(run.plan, augment=False).dataset()
    _, inputs, targets = (
        np.stack(column) for column in zip(*map(dataset.__getitem__, range(len(dataset))), strict=True)
    )
    return [
        {"step": update.done + 1, "samples": update.ids, "loss": _loss(update.weights, inputs, targets)}
        for update in run.updates
    ]


def _loss(weights: Arrays, inputs: Array, targets: Array) -> float | None:
    """On all samples and with no dropout, so that it differs between two runs only if their weights do."""
    values = inputs @ weights["w0"] + weights["b0"]
    for layer in range(1, sum(name.startswith("w") for name in weights)):
        values = np.tanh(values) @ weights[f"w{layer}"] + weights[f"b{layer}"]
    loss = float(np.mean(np.square(values - targets)))
    return float(f"{loss:.6g}") if np.isfinite(loss) else None
