"""accelerate_before.py, fixed so that it passes the audit. See docs/audit-fixes.md."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from safe_folders import commit, newest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

out = Path(sys.argv[1])
set_seed(0)
accelerator = Accelerator(cpu=True)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
loader = DataLoader(TensorDataset(torch.randn(32, 16), torch.randn(32, 1)), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(scheduler)

if folder := newest(out):
    accelerator.load_state(folder)
step = scheduler.last_epoch
for _ in range(step // len(loader), 4):
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        scheduler.step()
        step += 1
    accelerator.save_state(out / f"checkpoint-{step}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        commit(out, step, keep=2)
accelerator.save(accelerator.get_state_dict(model), out / "final.pt")
