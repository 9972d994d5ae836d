"""After a save fails on a full disk, the job never restarts, though the disk has room again."""

import resource
import sys
import tempfile

import torch
from safetensors import SafetensorError
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def train(folder, steps, resume):
    arguments = TrainingArguments(folder, max_steps=steps, save_steps=2, use_cpu=True, report_to="none")
    trainer = Trainer(Model(2, 10_000), arguments, train_dataset=[{"x": torch.ones(2)}] * 64)
    trainer.train(resume_from_checkpoint=resume)


with tempfile.TemporaryDirectory() as folder:
    train(folder, 2, resume=False)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))  # stands for a full disk
    try:
        train(folder, 4, resume=True)
    except (OSError, SafetensorError) as error:
        print(f"the save raised {error!r}")
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    try:
        train(folder, 6, resume=True)
    except ValueError as error:
        print(f"the restart raised {error!r}\nreproduced")
    else:
        sys.exit("not reproduced")
