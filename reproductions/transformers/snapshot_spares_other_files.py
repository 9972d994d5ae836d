"""save_total_limit deletes a user's backup, because it takes any folder `checkpoint-*` for its own."""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def train(folder, steps, resume):
    arguments = TrainingArguments(
        folder, max_steps=steps, save_steps=2, save_total_limit=2, use_cpu=True, report_to="none"
    )
    trainer = Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 64)
    trainer.train(resume_from_checkpoint=resume)


with tempfile.TemporaryDirectory() as folder:
    train(folder, 2, resume=False)
    shutil.copytree(f"{folder}/checkpoint-2", f"{folder}/checkpoint-2.bak")
    train(folder, 8, resume=True)
    print("the folder holds", sorted(path.name for path in Path(folder).iterdir()))
    if Path(folder, "checkpoint-2.bak").exists():
        sys.exit("not reproduced")
    print("reproduced")
