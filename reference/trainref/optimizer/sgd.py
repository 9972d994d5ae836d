"""Plain stochastic gradient descent."""

from collections.abc import Sequence

from trainref.device import Device
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.optimizer.groups import Parameters
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.optimizer import Change, Optimizer


class SGD(Optimizer):
    """weight -= rate * (gradient + weight_decay * weight)"""

    _kind = "SGD"

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Parameters | None = None,
        weight_decay: float | None = None,
        grad_clip: ClipGradByGlobalNorm | None = None,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay=weight_decay, grad_clip=grad_clip)

    def _update(self, changes: Sequence[Change], device: Device) -> None:
        for _, _, weight, gradient, rate, group in changes:
            decay = group.options["weight_decay"]
            weight -= rate * (gradient + decay * weight if decay else gradient)
