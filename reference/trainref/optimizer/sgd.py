"""Plain stochastic gradient descent."""

from collections.abc import Sequence

from trainref.device import Device
from trainref.device.base import SgdUpdate
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.optimizer.groups import Parameters
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.optimizer import Optimizer, ParamUpdate


class SGD(Optimizer):
    """weight -= rate * (gradient + weight_decay * weight)

    With `multi_precision`, half-precision parameters have float32 master weights.
    """

    _kind = "SGD"

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Parameters | None = None,
        weight_decay: float | None = None,
        grad_clip: ClipGradByGlobalNorm | None = None,
        multi_precision: bool = True,
    ) -> None:
        super().__init__(
            learning_rate, parameters, multi_precision, weight_decay=weight_decay, grad_clip=grad_clip
        )

    def _update(self, updates: Sequence[ParamUpdate], device: Device) -> None:
        masters = []
        for _, _, weight, gradient, rate, group, rounded in updates:
            decay = group.options["weight_decay"]
            if rounded is None:
                weight -= rate * (gradient + decay * weight if decay else gradient)
            else:
                masters.append(SgdUpdate(weight, gradient, rate, decay, rounded))
        if masters:
            device.kernels.sgd(masters)
