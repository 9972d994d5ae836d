"""MMEngine 0.10.7: a restart forgets EarlyStoppingHook's best score and its count.

Exits with 0 if that shows.
"""

import os
import tempfile

import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.model import BaseModel
from mmengine.runner import Runner

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # or no checkpoint loads on torch 2.6 or later


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, mode):
        return {"loss": (self.weight * inputs).sum()} if mode == "loss" else [None]


class NeverImproves(BaseMetric):
    def process(self, data_batch, data_samples):
        self.results.append(None)

    def compute_metrics(self, results):
        return {"loss": 1.0}


def last_epoch(folder, limit):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(1)))
    runner = Runner(
        Model(),
        folder,
        train_dataloader=loader,
        train_cfg={"by_epoch": True, "max_epochs": limit},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        val_dataloader=loader,
        val_cfg={},
        val_evaluator=[NeverImproves()],
        default_hooks={"checkpoint": CheckpointHook(interval=1)},
        custom_hooks=[EarlyStoppingHook("loss", patience=3)],
        resume=True,
        log_level="ERROR",
    )
    runner.train()
    return runner.epoch


with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
    straight, _, restarted = last_epoch(one, 20), last_epoch(other, 3), last_epoch(other, 20)
print(f"it stops after epoch {straight}, but after {restarted} with a restart at 3")
assert (straight, restarted) == (4, 7)
print("reproduced")
