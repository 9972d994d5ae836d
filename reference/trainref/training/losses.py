"""The default way to get a loss from a model, which the updater and the evaluator share."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from trainref.nn import Layer
from trainref.tensor import Tensor


def compute_losses(model: Layer, batch: Any) -> dict[str, Tensor]:
    """Call the model on the batch's parts. The result has what it returned, and under "loss" the total."""
    if isinstance(batch, Mapping):
        result = model(**batch)
    elif isinstance(batch, tuple | list):
        result = model(*batch)
    else:
        result = model(batch)

    losses = dict(result) if isinstance(result, Mapping) and result else {"loss": result}
    for loss in losses.values():
        if not isinstance(loss, Tensor) or loss.array.size != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(
                f"the model must return a one-element loss or a dict of them, found {found}. "
                "Compute the loss in the model, or override update_core (evaluate_core in an Evaluator)."
            )
    if "loss" not in losses:
        losses["loss"] = (
            losses["main"] if "main" in losses else functools.reduce(operator.add, losses.values())
        )
    return losses
