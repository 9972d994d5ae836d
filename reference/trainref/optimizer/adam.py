"""Adam and AdamW. Each parameter has two moments and the powers beta ** (t + 1) after its t updates."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from trainref.device import Array, xp
from trainref.device.kernels import adam_update
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.optimizer.groups import Group, Parameters
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.optimizer import Optimizer, Slots
from trainref.optimizer.paddle_state import read_adam_slots
from trainref.tensor import Tensor


class Adam(Optimizer):
    """Adam. `weight_decay` adds that multiple of the weight to the gradient."""

    _kind = "Adam"
    _tensor_slots = ("moment1", "moment2")
    _number_slots = ("beta1_power", "beta2_power")

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters | None = None,
        weight_decay: float | None = None,
        grad_clip: ClipGradByGlobalNorm | None = None,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
        )

    def _update(self, parameter: Tensor, weight: Array, gradient: Array, rate: float, group: Group) -> None:
        if decay := group.options["weight_decay"]:
            gradient = gradient + decay * weight
        self._advance(self._slots[parameter], weight, gradient, rate, group, shrink=1.0)

    def _advance(
        self, slots: Slots, weight: Array, gradient: Array, rate: float, group: Group, shrink: float
    ) -> None:
        beta1, beta2 = group.options["beta1"], group.options["beta2"]
        if not slots:
            slots.update({name: Tensor(xp().zeros_like(weight)) for name in self._tensor_slots})
            slots.update(beta1_power=beta1, beta2_power=beta2)
        elif slots["moment1"].dtype != weight.dtype:  # the layer was converted after a step
            slots.update({name: slots[name].astype(weight.dtype) for name in self._tensor_slots})
        correction = math.sqrt(1 - slots["beta2_power"])
        adam_update(
            weight,
            gradient,
            slots["moment1"].array,
            slots["moment2"].array,
            beta1=beta1,
            beta2=beta2,
            step_size=rate * correction / (1 - slots["beta1_power"]),
            epsilon=group.options["epsilon"] * correction,
            shrink=shrink,
        )
        slots["beta1_power"] *= beta1
        slots["beta2_power"] *= beta2

    def _paddle_slots(self, state: Mapping[str, Any]) -> dict[Tensor, Slots]:
        return read_adam_slots(state, list(self._slots))


class AdamW(Adam):
    """Adam with decoupled decay: each step first shrinks the weight by rate * weight_decay.

    `apply_decay_param_fun` is given a parameter's `name`, and says whether that parameter decays.
    """

    _kind = "AdamW"

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Parameters | None = None,
        weight_decay: float = 0.01,
        *,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: ClipGradByGlobalNorm | None = None,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, parameters, weight_decay, grad_clip)
        decays = apply_decay_param_fun
        self._undecayed = {tensor for tensor in self._slots if decays is not None and not decays(tensor.name)}

    def _update(self, parameter: Tensor, weight: Array, gradient: Array, rate: float, group: Group) -> None:
        decay = 0.0 if parameter in self._undecayed else group.options["weight_decay"]
        self._advance(self._slots[parameter], weight, gradient, rate, group, shrink=1 - rate * decay)
