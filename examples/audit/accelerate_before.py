"""A typical Accelerate job. docs/audit-fixes.md turns it into accelerate_after.py."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration, set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

out = Path(sys.argv[1])
set_seed(0)
project = ProjectConfiguration(out, automatic_checkpoint_naming=True, total_limit=2)
accelerator = Accelerator(cpu=True, project_config=project)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
loader = DataLoader(TensorDataset(torch.randn(32, 16), torch.randn(32, 1)), batch_size=8, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(scheduler)

if any(out.glob("checkpoints/*")):
    accelerator.load_state()
step = scheduler.last_epoch
project.iteration = step // len(loader)
for _ in range(step // len(loader), 4):
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        scheduler.step()
        step += 1
    accelerator.save_state()
accelerator.save(accelerator.get_state_dict(model), out / "final.pt")
