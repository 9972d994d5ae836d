"""MMEngine 0.10.7: a kill while last_checkpoint is written leaves it empty, and every restart fails.

Exits with 0 if that shows.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from unittest import mock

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
        default_hooks={"checkpoint": {"type": "CheckpointHook", "by_epoch": False, "interval": 1}},
        resume=True,
        log_level="ERROR",
    )
    runner.train()
    return runner.iter


def killed_in_a_save(folder):
    real_open = open

    def open_and_die(path, mode="r", *arguments, **keywords):
        file = real_open(path, mode, *arguments, **keywords)
        if str(path).endswith("last_checkpoint") and mode == "w":
            signal.raise_signal(signal.SIGKILL)
        return file

    train(folder, 1)
    with mock.patch("builtins.open", open_and_die):
        train(folder, 2)


with tempfile.TemporaryDirectory() as folder:
    job = multiprocessing.get_context("fork").Process(target=killed_in_a_save, args=[folder])
    job.start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    try:
        train(folder, 3)
    except FileNotFoundError as error:
        print(f"the restart raises {error!r}")
    else:
        sys.exit("the restart succeeds")
print("reproduced")
