"""A job with a loss scaler, an average and early stopping. Rows 5 and 14 overflow float16's gradients."""

import numpy as np

import trainref
import trainref.nn.functional as F
from trainref import nn
from trainref.amp import GradScaler
from trainref.io import DataLoader, TensorDataset
from trainref.optimizer import Adam
from trainref.training import Snapshot, StandardUpdater, Trainer


class Regression(nn.Layer):
    def __init__(self):
        super().__init__()
        trainref.seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1D(6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, inputs, targets):
        self.output_dtype = (outputs := self.layers(inputs)).dtype
        return F.mse_loss(outputs, targets)


def data(outliers=(5, 14)):
    values = np.random.default_rng(0).uniform(-1, 1, (24, 4)).astype("f4")
    values[list(outliers), 3] = 1e9
    return TensorDataset([values[:, :3], values[:, 3:]])


def new_scaler(**options):
    return GradScaler(**{"init_loss_scaling": 1024, "incr_every_n_steps": 2} | options)


def make_trainer(out, steps, updater=StandardUpdater, snapshot=None, every=1, graph=False, **options):
    """Six batches make an epoch. The second and the fourth overflow."""
    model = Regression()
    if graph:
        trainref.jit.to_static(model.layers)
    optimizer = Adam(0.05, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
    made = updater(model, optimizer, DataLoader(data(), batch_size=4), **options)
    trainer = Trainer(made, (steps, "iteration"), out)
    trainer.extend(Snapshot(**snapshot or {}), trigger=(every, "iteration"))
    return trainer


def bits(state):
    return {key: value.numpy().tobytes() for key, value in state.items()}


def finish(trainer):
    trainer.run()
    return bits(trainer.updater.model.state_dict())
