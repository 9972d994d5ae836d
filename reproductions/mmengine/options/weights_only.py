"""MMEngine 0.10.7: on torch 2.6 or later, it cannot resume from its own checkpoint.

Exits with 0 if that shows.
"""

import pickle
import sys
import tempfile

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner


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
        default_hooks={"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1}},
        resume=True,
        log_level="ERROR",
    )
    runner.train()
    return runner.iter


with tempfile.TemporaryDirectory() as folder:
    train(folder, 1)
    try:
        train(folder, 2)
    except pickle.UnpicklingError as error:
        print(f"the restart raises {error!r}")
    else:
        sys.exit("the restart succeeds")
print("reproduced")
