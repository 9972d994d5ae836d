"""The models, optimizers and trainers that this folder runs on each rank."""

from contextlib import nullcontext

import numpy as np

import trainref
import trainref.distributed as dist
import trainref.nn.functional as F
from trainref import nn, to_tensor
from trainref.distributed.environment import current_group
from trainref.io import DataLoader, DistributedBatchSampler, TensorDataset
from trainref.optimizer import AdamW
from trainref.training import Evaluator, JsonLog, Snapshot, StandardUpdater, Trainer

RANK, SIZE = dist.get_rank(), dist.get_world_size()


class Net(nn.Layer):
    def __init__(self, seed=0, dtype="float32"):
        super().__init__()
        trainref.seed(seed)
        self.body = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
        self.branch, self.never = nn.Linear(5, 1), nn.Linear(1, 1)
        self.scale, self.empty = nn.Parameter(np.float32(1.5)), nn.Parameter(np.zeros(0, "f4"))
        self.to(dtype=dtype)

    def forward(self, x, branch=True):
        out = self.body(x) * self.scale
        return (out + self.branch(x) if branch else out).square().mean()


def rows(step, rank=RANK, dtype="float32"):
    return to_tensor(np.random.default_rng([step, rank]).normal(size=(4, 5)), dtype)


def bits(model):
    return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]


def is_same_everywhere(value):
    return all(other == value for other in current_group().all_gather_object("a check", value))


def make_adamw(model):
    first, *rest = model.parameters()
    groups = [{"params": [first], "weight_decay": 0.3, "learning_rate": 2}, {"params": rest}]
    return AdamW(0.05, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.2))


def build(sharded, make=make_adamw, dtype="float32", seed=RANK):
    model = trainref.DataParallel(Net(seed, dtype), comm_buffer_size=100 / 2**20)
    optimizer = make(model)
    return dist.group_sharded_parallel(model, optimizer, "os_g")[:2] if sharded else (model, optimizer)


def train(model, optimizer, steps, held=(False,), dtype="float32"):
    for step in steps:
        for number, is_no_sync in enumerate(held):
            with model.no_sync() if is_no_sync else nullcontext():
                model(rows(10 * step + number, dtype=dtype), branch=(RANK + step) % 3 == 0).backward()
        optimizer.step()
        (model.clear_gradients if step % 2 else optimizer.clear_grad)()
    return bits(model)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1D(5), nn.Dropout(0.3), nn.Linear(5, 2))

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x), labels)


class OwnAccumulation(StandardUpdater):
    def update_core(self, batch):
        self.model(*batch).backward()
        if self.state.iteration % 3 == 2:
            self.optimizer.step()
            self.optimizer.clear_grad()


def make_loader(samples=41, **options):
    data = TensorDataset(
        [np.random.default_rng(0).normal(size=(samples, 3)).astype("f4"), np.arange(samples) % 2]
    )
    return DataLoader(data, batch_sampler=DistributedBatchSampler(data, 4, **options))


def make_trainer(out, steps, sharded=True, updater=StandardUpdater, accumulate=None, **options):
    trainref.seed(RANK)
    model = trainref.DataParallel(Classifier())
    optimizer = make_adamw(model)
    if sharded:
        dist.group_sharded_parallel(model, optimizer, "os_g")
    trainer = Trainer(
        updater(model, optimizer, make_loader(shuffle=True), accumulate=accumulate), (steps, "iteration"), out
    )
    trainer.extend(Evaluator(model, make_loader(12)), trigger=(4, "iteration"))
    trainer.extend(JsonLog())
    trainer.extend(Snapshot(**{"max_size": 2} | options), trigger=(1, "iteration"))
    return trainer


def run(out, steps, **options):
    trainer = make_trainer(out, steps, **options)
    trainer.run()
    return bits(trainer.updater.model)
