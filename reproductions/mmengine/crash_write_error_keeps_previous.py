"""MMEngine 0.10.7: with max_keep_ckpts=1, a save that fails has already deleted the only checkpoint.

Exits with 0 if that shows.
"""

import os
import sys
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


def train(folder, steps):
    runner = Runner(
        Model(),
        folder,
        train_dataloader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4))),
        train_cfg={"by_epoch": False, "max_iters": steps},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={
            "checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "max_keep_ckpts": 1}
        },
        resume=True,
        log_level="ERROR",
    )
    runner.train()
    return runner.iter


with tempfile.TemporaryDirectory() as folder:
    full = Path(folder, "iter_2.pth")
    full.symlink_to("/dev/full")  # each write fails as on a full disk
    try:
        train(folder, 2)
    except OSError as error:
        print(f"the second save raises {error!r}")
    full.unlink()
    try:
        train(folder, 2)
    except FileNotFoundError as error:
        print(f"the restart raises {error!r}")
    else:
        sys.exit("the restart succeeds")
print("reproduced")
