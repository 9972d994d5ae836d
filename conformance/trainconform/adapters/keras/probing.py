"""Reports each step of `fit` to the probe. A callback cannot do that, since it never sees the batch."""

import itertools
from typing import Any

import jax
import keras
import numpy as np

from trainconform.adapters.keras.model import read_average, read_model
from trainconform.backend import Plan, Probe


def attach(probe: Probe, model: Any, plan: Plan) -> None:
    """Wrap the compiled step. On JAX it is a function of the state, and the variables lag behind."""
    model.make_train_function()
    step = model.train_function

    def probed(state: Any, batches: Any) -> Any:
        inputs, targets, ids = next(batches)
        groups = (model.trainable_variables, model.non_trainable_variables, model.optimizer.variables)
        values = [pair for each in zip(groups, state, strict=False) for pair in zip(*each, strict=True)]
        with keras.StatelessScope(values):
            done, rate = int(model.optimizer.iterations), float(model.optimizer.learning_rate)
            ones = np.ones((1, 32), np.float32)
            draws = model.get_layer("dropout")(ones, training=True) if plan.dropout else None
            weights = read_model(model)
            scale = float(model.optimizer.scale_loss(1.0)) if plan.loss_scale else None
            average = read_average(model) if plan.average and done else None
        probe.update(done, np.asarray(ids), rate, weights, draws, loss_scale=scale, average=average)
        if plan.precision:
            # Nothing leaves the compiled step, so the layers run once more. Each has its own policy.
            with keras.StatelessScope(values):
                probe.computed(np.asarray(model(inputs, training=True)))
        return step(state, iter([(inputs, targets)]))

    counts: Any = None

    def timed(state: Any, batches: Any) -> Any:
        nonlocal counts
        inputs, targets, ids = next(batches)
        counts = counts or itertools.count(int(state[2][0]))  # the optimizer's first variable
        probe.update(next(counts), ids, plan.learning_rate, {})
        results = step(state, iter([(inputs, targets)]))
        if plan.save_every:
            jax.block_until_ready(results)
            probe.stepped()
        return results

    model.train_function = timed if probe.is_timed else probed
