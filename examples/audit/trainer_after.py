"""trainer_before.py, fixed so that it passes the audit. See docs/audit-fixes.md."""

import sys

import torch
from accelerate import PartialState
from safe_folders import commit, newest
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.net(x), labels)}


class Commit(TrainerCallback):
    def on_save(self, args, state, control, **kwargs):
        PartialState().wait_for_everyone()
        if args.should_save:
            commit(out, state.global_step, best=state.best_model_checkpoint)


out = sys.argv[1]
set_seed(0)
data = [{"x": torch.randn(16), "labels": torch.randn(1)} for _ in range(32)]
args = TrainingArguments(out, max_steps=12, save_steps=3, use_cpu=True, report_to="none")
trainer = Trainer(Model(), args, train_dataset=data)
trainer.add_callback(Commit())
trainer.train(resume_from_checkpoint=newest(out))
trainer.save_model(f"{out}/final")
