"""A PyTorch job with every kind of training state. `--lose` leaves some out of the checkpoint."""

import argparse
import copy
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--lose", nargs="*", default=[])
parser.add_argument("--unloaded", nargs="*", default=[], help="saved, but not loaded")
parser.add_argument("--habits", nargs="*", default=[])
options = parser.parse_args()
habits, path = set(options.habits), options.out / "checkpoint.pt"
STEPS, BATCHES = 12, 4


class Average:
    def __init__(self, model):
        self.shadow = {name: each.detach().clone() for name, each in model.named_parameters()}

    def update(self, model):
        for name, each in model.named_parameters():
            self.shadow[name].lerp_(each.detach(), 0.1)

    def state_dict(self):
        return self.shadow

    def load_state_dict(self, state):
        self.shadow = state


class Net(nn.Sequential):
    def __init__(self):
        dropout = nn.Dropout(0.0 if "no-dropout" in habits else 0.2)
        super().__init__(nn.Linear(8, 16), nn.BatchNorm1d(16), dropout, nn.Linear(16, 2))
        self.register_buffer("calls", torch.zeros(2), persistent=False)

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def main():
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    data = TensorDataset(torch.randn(8 * BATCHES, 8), torch.randn(8 * BATCHES, 2))
    shuffler = torch.Generator().manual_seed(1)
    noise = np.random.default_rng(2)
    for_logging = random.Random(3)  # never saved, and harmless
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    swa = swa_utils.AveragedModel(model)
    ema = copy.deepcopy(model)
    average = Average(model)
    shadow = [each.detach().clone() for each in model.parameters()]
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
    objects |= {"swa": swa, "ema": ema, "average": average}
    parts = {name: (each.state_dict, each.load_state_dict) for name, each in objects.items()} | {
        "shadow": (lambda: shadow, lambda saved: torch._foreach_copy_(shadow, saved)),
        "torch": (torch.get_rng_state, torch.set_rng_state),
        "shuffler": (lambda: epoch_start, shuffler.set_state),
        "noise": (
            lambda: noise.bit_generator.state,
            lambda saved: setattr(noise.bit_generator, "state", saved),
        ),
        "numpy": (np.random.get_state, np.random.set_state),
    }
    step = 0
    if path.exists():
        checkpoint = torch.load(path, weights_only=False)
        for name in parts:
            if name not in options.lose + options.unloaded:
                parts[name][1](checkpoint[name])
        step = checkpoint["step"]
    skip = 0 if "position" in options.lose else step % BATCHES
    forward = torch.compile(model, backend="eager") if "compiled" in habits else model
    while step < STEPS:
        epoch_start = shuffler.get_state()
        order = (
            torch.randperm(len(data), generator=shuffler) if "in-order" not in habits else range(len(data))
        )
        own = None if "shared-seed" in habits else torch.Generator()
        for x, y in DataLoader(data, 8, sampler=[int(each) for each in order][8 * skip :], generator=own):
            if "logs-at-random" in habits:
                for_logging.random()
            if "in-order" not in habits:
                x = x + noise.normal()
            loss = nn.functional.mse_loss(forward(x), y + np.random.normal() * ("in-order" not in habits))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            swa.update_parameters(model)
            average.update(model)
            with torch.no_grad():
                torch._foreach_lerp_(list(ema.parameters()), list(model.parameters()), 0.2)
                torch._foreach_lerp_(shadow, list(model.parameters()), 0.3)
            step += 1
            if step % BATCHES == 0:
                epoch_start = shuffler.get_state()
            if step % 6 == 0:
                checkpoint = {name: get() for name, (get, _) in parts.items() if name not in options.lose}
                torch.save(checkpoint | {"step": step}, path.with_suffix(".tmp"))
                path.with_suffix(".tmp").replace(path)
            if step == STEPS:
                break
        skip = 0
    torch.save(model.state_dict(), options.out / "final.pt")


main()
