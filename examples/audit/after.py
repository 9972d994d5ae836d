"""before.py, fixed so that it passes the audit. See docs/audit.md."""

import os
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

out = Path(sys.argv[1])
out.mkdir(exist_ok=True)
checkpoint = out / "checkpoint.pt"
torch.manual_seed(0)
batches = list(zip(torch.randn(4, 32, 16), torch.randn(4, 32, 1), strict=True))
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters())


def save(step):
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    temporary = checkpoint.with_suffix(".tmp")
    with temporary.open("wb") as file:
        torch.save(state | {"rng": torch.get_rng_state()}, file)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(checkpoint)
    folder = os.open(out, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def load():
    # torch.save writes checksums, but torch.load does not verify them.
    if member := zipfile.ZipFile(checkpoint).testzip():
        sys.exit(f"{checkpoint} is corrupted, in {member}")
    state = torch.load(checkpoint)
    torch.set_rng_state(state["rng"])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return state["step"]


for step in range(load() if checkpoint.exists() else 0, 12):
    x, y = batches[step % len(batches)]
    optimizer.zero_grad()
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    if (step + 1) % 3 == 0:
        save(step + 1)
torch.save(model.state_dict(), out / "final.pt")
