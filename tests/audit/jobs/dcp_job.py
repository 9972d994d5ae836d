"""For torchrun: FSDP2 with DCP. It saves in the background (`async`), `reused` or `committed` folders."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

sys.path.append(str(Path(__file__).parents[3] / "examples" / "audit"))
from safe_folders import commit, newest

out, mode = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo")
savers = dist.new_group(backend="gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
state = {"model": model.state_dict(), "step": 0}
written = max((each.parent for each in out.glob("*/.metadata")), default=None)
if folder := newest(out) if mode == "committed" else written:
    dcp.load(state, checkpoint_id=folder)
    model.load_state_dict(state["model"])
saving = None
for step in range(state["step"] + 1, 7):
    inputs = torch.rand(8, 16, generator=torch.Generator().manual_seed(8 * step + dist.get_rank()))
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "step": step}
    if step % 2 == 0 and mode == "reused":
        dcp.save(state, checkpoint_id=out / "latest")
    elif step % 2 == 0 and mode == "committed":
        dcp.save(state, checkpoint_id=out / f"checkpoint-{step}")
        dist.barrier()
        if dist.get_rank() == 0:
            commit(out, step)
    elif step % 2 == 0:
        saving and saving.result()
        saving = dcp.async_save(state, checkpoint_id=out / f"step-{step}", process_group=savers)
saving and saving.result()
weights = {name: each.full_tensor() for name, each in model.state_dict().items()}
if dist.get_rank() == 0:
    torch.save(weights, out / "final.pt")
dist.barrier()
dist.destroy_process_group()
