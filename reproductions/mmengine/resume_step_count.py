"""MMEngine 0.10.7: after a save by iteration, the epoch-based loop runs the saved epoch again in full.

Exits with 0 if that shows.
"""

import os
import tempfile
from pathlib import Path

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # or no checkpoint loads on torch 2.6 or later


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, mode):
        return {"loss": (self.weight * inputs).sum()}


def train(folder):
    runner = Runner(
        Model(),
        folder,
        train_dataloader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4))),
        train_cfg={"by_epoch": True, "max_epochs": 3},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1}},
        resume=True,
        log_level="ERROR",
    )
    runner.train()
    return runner.iter


with tempfile.TemporaryDirectory() as folder:
    straight = train(folder)
    Path(folder, "last_checkpoint").write_text(f"{folder}/iter_5.pth")  # as after a kill in step 6
    restarted = train(folder)
print(f"3 epochs of 4 steps end at step {straight}, but at {restarted} after a restart from step 5")
assert (straight, restarted) == (12, 13)
print("reproduced")
