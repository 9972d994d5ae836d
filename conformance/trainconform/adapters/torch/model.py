"""Reports a step, for the trainers that do not use `trainconform.pytorch.Job`."""

from typing import Any

import torch
from torch import nn

from trainconform.backend import Probe
from trainconform.pytorch import read_weights


def report_step(probe: Probe, done: int, ids: Any, model: Any, optimizer: Any) -> None:
    """Call `probe.update` for a model on the CPU, which may be inside wrappers."""
    dropouts = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
    draws = dropouts[0](torch.ones(32)) if dropouts else None
    probe.update(done, ids, optimizer.param_groups[0]["lr"], read_weights(model), draws)
