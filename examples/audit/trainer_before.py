"""A typical job for the transformers Trainer. docs/audit-fixes.md turns it into trainer_after.py."""

import sys

import torch
from torch import nn
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}


out = sys.argv[1]
set_seed(0)
data = [{"x": torch.randn(16), "labels": torch.randn(1)} for _ in range(32)]
args = TrainingArguments(out, max_steps=12, save_steps=3, save_total_limit=2, use_cpu=True, report_to="none")
trainer = Trainer(Model(), args, train_dataset=data)
trainer.train(resume_from_checkpoint=get_last_checkpoint(out))
trainer.save_model(f"{out}/final")
