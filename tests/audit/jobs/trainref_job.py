"""With --own-generator it draws from a hand-made generator, which no snapshot holds."""

import sys

import numpy as np

import trainref
import trainref.distributed as dist
from trainref import nn
from trainref.io import DataLoader, DistributedBatchSampler, TensorDataset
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
trained, optimizer = model, Adam(0.01, parameters=model.parameters())
if "--sharded" in sys.argv:
    trained, optimizer, _ = dist.group_sharded_parallel(model, optimizer, level="os_g")
    loader = DataLoader(
        loader.dataset, batch_sampler=DistributedBatchSampler(loader.dataset, 4, shuffle=True)
    )
updater = StandardUpdater(trained, optimizer, loader)
trainer = Trainer(updater, stop_trigger=(15, "iteration"), out=sys.argv[1])
trainer.extend(Snapshot(max_size=2, background="--background" in sys.argv), trigger=(3, "iteration"))
trainer.extend(JsonLog(), trigger=(1, "iteration"))
trainer.run()
if dist.get_rank() == 0:
    trainref.save(model.state_dict(), f"{sys.argv[1]}/final.pdparams")
