"""With --careful it passes over a checkpoint that the Trainer has not finished."""

import json
import sys
from pathlib import Path

import torch
import transformers

out = Path(sys.argv[1])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.net(x), labels)}


def is_finished(folder):
    try:
        return json.loads((folder / "trainer_state.json").read_text())
    except (OSError, ValueError):
        return False


transformers.set_seed(0)
data = [{"x": torch.randn(16), "labels": torch.randn(1)} for _ in range(32)]
arguments = transformers.TrainingArguments(
    out, max_steps=12, save_steps=3, save_total_limit=2, use_cpu=True, report_to="none"
)
trainer = transformers.Trainer(Model(), arguments, train_dataset=data)
folders = [each for each in out.glob("checkpoint-*") if "--careful" not in sys.argv or is_finished(each)]
newest = max(folders, key=lambda folder: int(folder.name.partition("-")[2]), default=None)
trainer.train(resume_from_checkpoint=newest and str(newest))
trainer.save_model(out / "final")
