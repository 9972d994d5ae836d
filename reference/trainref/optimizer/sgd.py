"""Plain stochastic gradient descent."""

from trainref.device import Array
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.optimizer.groups import Group, Parameters
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.optimizer import Optimizer
from trainref.tensor import Tensor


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

    def _update(self, parameter: Tensor, weight: Array, gradient: Array, rate: float, group: Group) -> None:
        if decay := group.options["weight_decay"]:
            gradient = gradient + decay * weight
        weight -= rate * gradient
