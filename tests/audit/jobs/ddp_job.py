"""Two ranks with dropout. With --one-state, both get rank 0's generator back."""

import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # once, and not in each rank
import torch.distributed as dist
from torch import nn


def train(rank, out):
    dist.init_process_group("gloo", f"file://{os.environ['TMPDIR']}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    inputs = torch.randn(6, 8, 4)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)))
    optimizer = torch.optim.Adam(model.parameters())
    start, path = 0, out / "checkpoint.pt"
    if path.exists():
        start, weights, moments, states = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        torch.set_rng_state(states[rank % len(states)])
    for step in range(start, 6):
        optimizer.zero_grad()
        model(inputs[step]).square().mean().backward()
        optimizer.step()
        if step % 3 == 2:
            states = [torch.get_rng_state() for _ in range(2)]
            dist.all_gather(states, torch.get_rng_state())
            if rank == 0:
                states = states[:1] if "--one-state" in sys.argv else states
                torch.save((step + 1, model.state_dict(), optimizer.state_dict(), states), out / "draft")
                (out / "draft").replace(path)
    if rank == 0:
        torch.save(model.state_dict(), out / "final.pt")
    dist.barrier()
    # Freeing the group can deadlock: it holds the GIL, and joins a gloo thread that needs it.
    os._exit(0)


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.multiprocessing.start_processes(train, (Path(sys.argv[1]),), 2, start_method="fork")
