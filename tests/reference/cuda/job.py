"""A job that uses every kernel, and reads no value unless it is told to."""

import numpy as np

import trainref
import trainref.nn.functional as F
from trainref import nn
from trainref.io import DataLoader, TensorDataset
from trainref.optimizer import AdamW, lr
from trainref.training import StandardUpdater, Trainer

IDS = np.random.default_rng(0).integers(0, 7, (48, 5))


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 8)
        self.hidden = nn.Sequential(
            nn.Linear(8, 8, bias_attr=False), nn.BatchNorm1D(8), nn.GELU(), nn.Dropout(0.2)
        )
        self.classes = nn.Linear(8, 3)

    def forward(self, ids, labels):
        return F.cross_entropy(self.classes(self.hidden(self.words(ids).mean(1))), labels)


def make_trainer(out, steps, *, workers=0, accumulate=None, ids=IDS):
    trainref.seed(3)
    model = Classifier()
    schedule = lr.ExponentialDecay(0.02, 0.95)
    optimizer = AdamW(schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.5))
    loader = DataLoader(TensorDataset([ids, ids[:, 0] % 3]), batch_size=8, shuffle=True, num_workers=workers)
    trainer = Trainer(
        StandardUpdater(model, optimizer, loader, accumulate=accumulate), (steps, "iteration"), out
    )
    trainer.extend(lambda _: schedule.step(), name="schedule")
    return trainer


def weights(trainer):
    return {key: tensor.numpy() for key, tensor in trainer.updater.model.state_dict().items()}


def assert_near(found, expected, tolerance):
    assert list(found) == list(expected)
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], tolerance, tolerance, err_msg=key, strict=True)
