"""For torchrun: each rank saves its own file, and rank 0 then commits the folder."""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist

out, commits = Path(sys.argv[1]), "--no-commit" not in sys.argv
dist.init_process_group("gloo")
rank = dist.get_rank()
weights, start = torch.zeros(500), 0


def saves():
    return sorted(out.glob("step-*"), key=lambda path: int(path.name[5:]))


if saves():
    weights, start = torch.load(saves()[-1] / f"rank{rank}.pt")
for step in range(start, 4):
    gradient = weights - torch.randn(500, generator=torch.Generator().manual_seed(2 * step + rank))
    dist.all_reduce(gradient)
    weights -= 0.1 * gradient
    folder = out / ("draft" if commits else f"step-{step + 1}")
    folder.mkdir(exist_ok=True)
    torch.save((weights, step + 1), folder / f"rank{rank}.pt")
    dist.barrier()
    if rank == 0:
        folder.rename(out / f"step-{step + 1}")
        for old in saves()[:-1]:
            shutil.rmtree(old)
    dist.barrier()
if rank == 0:
    torch.save(weights, out / "final.pt")
dist.destroy_process_group()
