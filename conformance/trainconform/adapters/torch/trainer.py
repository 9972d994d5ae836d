"""The loop of PyTorch's recipe for mixed precision, which grades `torch.autocast` and `GradScaler` alone."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from trainconform.adapters.torch.capturing import compiled
from trainconform.backend import Arrays, LossScale, Plan, Probe, TrainerPart
from trainconform.pytorch import Job, to_array, to_tensor


def grad_scaler(settings: LossScale | None) -> Any:
    if settings is None:
        return torch.amp.GradScaler("cpu", enabled=False)
    return torch.amp.GradScaler("cpu", settings.initial, growth_interval=settings.growth_interval)


class Trainer(TrainerPart):
    has_loop = False
    supports: Collection[str] = ("precision", "loss_scale", "accumulate", "graph")

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        torch.manual_seed(plan.seed)
        # With a precision, the job would hook a layer, which cannot be compiled. Nothing converts the output.
        job = Job(replace(plan, precision=None), probe)
        model, loader = self.prepare(job)
        scaler = grad_scaler(plan.loss_scale)
        autocast = torch.autocast("cpu", getattr(torch, plan.precision)) if plan.precision else nullcontext()
        batches = chain.from_iterable(repeat(loader))
        for done in range(plan.steps):
            for batch in islice(batches, plan.accumulate):
                scale = scaler.get_scale() if plan.loss_scale else None
                inputs, targets = job.report(done, batch, loss_scale=scale)
                with autocast:
                    outputs = model(inputs)
                    loss = job.criterion(outputs, targets) / plan.accumulate
                if plan.precision:
                    probe.computed(to_array(outputs))
                scaler.scale(loss).backward()
            scaler.step(job.optimizer)
            scaler.update()
            job.optimizer.zero_grad()
        return job.weights()

    def prepare(self, job: Job) -> tuple[Any, Any]:
        if not job.plan.graph:
            return job.model, job.loader()
        # This first call is outside autocast, so a graph that is wrongly reused would compute in float32.
        model = compiled(job.model)
        model(to_tensor(job.plan.example_inputs()))
        return model, job.loader()


class RankTrainer(Trainer):
    supports = ("precision", "loss_scale", "accumulate")

    def prepare(self, job: Job) -> tuple[Any, Any]:
        sampler = DistributedSampler(job.dataset, shuffle=False)
        return torch.nn.parallel.DistributedDataParallel(job.model), job.loader(sampler=sampler)
