"""A trainref loop without the Trainer. The arguments after the folder name what it does not restore."""

import copy
import sys
from pathlib import Path

import trainref
from trainref import nn
from trainref.optimizer import Adam, lr

out, lost = Path(sys.argv[1]), sys.argv[2:]
trainref.seed(0)
inputs = trainref.randn([6, 8, 4])
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
average = copy.deepcopy(model)
optimizer = Adam(schedule := lr.StepDecay(0.01, 2), parameters=model.parameters())
forward = trainref.jit.to_static(lambda x: model(x)) if "--static" in lost else model
objects, start = {"model": model, "optimizer": optimizer, "average": average}, 0
scaler = objects["scaler"] = trainref.amp.GradScaler("--scaled" in lost, incr_every_n_steps=2)
if (out / "checkpoint").exists():
    state = trainref.load(out / "checkpoint")
    start = state["step"]
    for name, each in objects.items():
        if name not in lost:
            each.set_state_dict(state[name])
    if "random" not in lost:
        trainref.set_rng_state(state["random"])


def train(x):
    scaler.scale((forward(x) ** 2).mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.clear_grad()
    schedule.step()


train = trainref.jit.to_static(train) if "--static-step" in lost else train
for step in range(start, 6):
    train(inputs[step])
    for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
        mean.set_value(0.9 * mean.numpy() + 0.1 * weight.numpy())
    if step % 3 == 2:
        state = {name: each.state_dict() for name, each in objects.items() if name not in lost}
        trainref.save(state | {"step": step + 1, "random": trainref.get_rng_state()}, out / "checkpoint")
trainref.save(model.state_dict(), out / "final.pdparams")
