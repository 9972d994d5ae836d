"""A job that has reached max_steps inside an epoch trains past it when it is started again."""

import sys
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def train(folder, resume):
    arguments = TrainingArguments(folder, max_steps=6, save_steps=2, use_cpu=True, report_to="none")
    trainer = Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 64)
    return trainer.train(resume_from_checkpoint=resume).global_step


with tempfile.TemporaryDirectory() as folder:
    ends = [train(folder, resume) for resume in (False, True, True)]
    print("with max_steps=6, three starts end at steps", ends)
    if ends == [6, 6, 6]:
        sys.exit("not reproduced")
    print("reproduced")
