"""The adapter's own loop, for a framework on PyTorch that saves neither the data position nor RNG state.

Both follow from the step, so a restart is exact if the framework restores all that it does save.
"""

from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch import distributed
from torch.utils.data import DistributedSampler

from trainconform.backend import Glue
from trainconform.pytorch import Job

POSITION = Glue(
    "The framework saves no data position or RNG state. The adapter derives both from the step.",
    touches=("parallel.async-isolated", "parallel.damaged-shard"),
    does=(
        *("resume.epoch-order", "resume.data-order", "resume.random-state", "resume.accumulation"),
        *("resume.exact*", "parallel.resume-*"),
    ),
)


def steps_from(done: int, job: Job) -> Iterator[Any]:
    """This rank's batch for each step that is left. The plan's steps are seeded one by one."""
    for step, batch in zip(range(done, job.plan.steps), _batches_from(done, job), strict=False):
        torch.default_generator.manual_seed(hash((job.plan.seed, distributed.get_rank(), step)))
        yield batch


def fire_hooks(done: int, job: Job) -> None:
    """The framework has no hooks. These let the suite pause a rank before a save."""
    for hook in job.plan.hooks:
        if done % hook.period == 0:
            job.probe.fired(hook)


def _batches_from(step: int, job: Job) -> Iterator[Any]:
    sampler = DistributedSampler(job.dataset, shuffle=job.plan.shuffle, seed=job.plan.seed)
    loader = job.loader(sampler=sampler)
    first_epoch, read = divmod(step, len(loader))
    for epoch in count(first_epoch):
        sampler.set_epoch(epoch)
        yield from islice(loader, read if epoch == first_epoch else 0, None)
