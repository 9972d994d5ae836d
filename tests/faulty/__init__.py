"""Deliberately faulty backends. Each gets one thing wrong, and says which clause must catch it, and how.

`faulty:KeepsOldest` names one on the command line.
"""

from faulty import (  # noqa: F401
    background_saves,
    buckets,
    crashes,
    endings,
    graphs,
    loaders,
    modes,
    monitors,
    optimizers,
    paddle_conventions,
    precisions,
    rank_jobs,
    rank_saves,
    replicas,
    resumes,
    states,
    stores,
    streams,
    syncs,
    tensors,
    texts,
    trainer_states,
    trainers,
    whole_models,
)
from faulty.registry import FAULTS


def __getattr__(name):
    if name not in FAULTS:
        raise AttributeError(name)
    return FAULTS[name].backend
