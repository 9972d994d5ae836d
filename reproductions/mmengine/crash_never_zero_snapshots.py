"""MMEngine 0.10.7: with max_keep_ckpts=1, a kill as a save begins leaves no checkpoint.

Exits with 0 if that shows.
"""

import multiprocessing
import os
import signal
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


def killed_in_a_save(folder):
    def die_before_the_second_file(event, arguments):
        if event == "open" and str(arguments[0]).endswith("iter_2.pth"):
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(die_before_the_second_file)
    train(folder, 2)


with tempfile.TemporaryDirectory() as folder:
    job = multiprocessing.get_context("fork").Process(target=killed_in_a_save, args=[folder])
    job.start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    saved, left = Path(folder, "last_checkpoint").read_text(), list(Path(folder).glob("*.pth"))
print(f"{saved} was saved, and the checkpoints left are {left}")
assert not left
print("reproduced")
