"""With --own-generator it draws from a hand-made generator, which no snapshot holds."""

import sys

import numpy as np

import trainref
from trainref import nn
from trainref.io import DataLoader, TensorDataset
from trainref.optimizer import Adam
from trainref.training import JsonLog, Snapshot, StandardUpdater, Trainer

noise, seeds = np.random.default_rng(0), [1]


class Regression(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(30, 1)

    def forward(self, x, y):
        seeds[0] = seeds[0] * 75 % 65537
        shift = seeds[0] / 65537 if "--own-generator" in sys.argv else noise.normal()
        return ((self.linear(x) - y + shift) ** 2).mean()


trainref.seed(0)
x, model = trainref.randn([32, 30]), Regression()
loader = DataLoader(TensorDataset([x, x[:, :1]]), batch_size=8, shuffle=True)
updater = StandardUpdater(model, Adam(0.01, parameters=model.parameters()), loader)
trainer = Trainer(updater, stop_trigger=(15, "iteration"), out=sys.argv[1])
trainer.extend(Snapshot(max_size=2, background="--background" in sys.argv), trigger=(3, "iteration"))
trainer.extend(JsonLog(), trigger=(1, "iteration"))
trainer.run()
trainref.save(model.state_dict(), f"{sys.argv[1]}/final.pdparams")
