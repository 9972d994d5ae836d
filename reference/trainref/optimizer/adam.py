"""Adam and AdamW. Each parameter has two moments and the powers beta ** (t + 1) after its t updates."""

import math
from collections.abc import Callable, Sequence

from trainref.device import Device
from trainref.device.base import AdamUpdate
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.optimizer.groups import Parameters
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.optimizer import Optimizer, ParamUpdate
from trainref.optimizer.tuner import KernelTuner
from trainref.tensor import Tensor, to_tensor


class Adam(Optimizer):
    """Adam. `weight_decay` adds that multiple of the weight to the gradient.

    With `multi_precision`, half-precision parameters have float32 master weights. Moments are never half.
    """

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
        *,
        multi_precision: bool = True,
    ) -> None:
        super().__init__(
            learning_rate,
            parameters,
            multi_precision,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            weight_decay=weight_decay,
            grad_clip=grad_clip,
        )
        self._tuner = KernelTuner()

    @property
    def kernel_variant(self) -> str | None:
        """How the last step's kernel was run: the default way, or autotune's choice. None before a step."""
        return self._tuner.variant

    def _update(self, updates: Sequence[ParamUpdate], device: Device) -> None:
        self._tuner.run(device, [self._kernel_arguments(update, device) for update in updates])
        for update in updates:
            slots, options = self._slots[update.parameter], update.group.options
            slots["beta1_power"] *= options["beta1"]
            slots["beta2_power"] *= options["beta2"]

    def _kernel_arguments(self, update: ParamUpdate, device: Device) -> AdamUpdate:
        slots, options, weight = self._slots[update.parameter], update.group.options, update.weight
        if "moment1" not in slots:
            slots.update({name: Tensor(device.xp.zeros_like(weight)) for name in self._tensor_slots})
            slots.update(beta1_power=options["beta1"], beta2_power=options["beta2"])
        elif (moment := slots["moment1"].array).dtype != weight.dtype or type(moment) is not type(weight):
            # The layer was converted or moved after a step.
            slots.update(
                {name: to_tensor(slots[name], weight.dtype, device.place) for name in self._tensor_slots}
            )
        correction = math.sqrt(1 - slots["beta2_power"])
        shrink, decay = self._shrink_and_decay(update)
        step_size = update.rate * correction / (1 - slots["beta1_power"])
        arrays = weight, update.gradient, slots["moment1"].array, slots["moment2"].array
        beta1, beta2, epsilon = options["beta1"], options["beta2"], options["epsilon"] * correction
        return AdamUpdate._make((*arrays, beta1, beta2, step_size, epsilon, shrink, decay, update.rounded))

    def _shrink_and_decay(self, update: ParamUpdate) -> tuple[float, float]:
        return 1.0, update.group.options["weight_decay"]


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
        multi_precision: bool = True,
    ) -> None:
        super().__init__(
            learning_rate,
            beta1,
            beta2,
            epsilon,
            parameters,
            weight_decay,
            grad_clip,
            multi_precision=multi_precision,
        )
        decays = apply_decay_param_fun
        self._undecayed = {tensor for tensor in self._slots if decays is not None and not decays(tensor.name)}

    def _shrink_and_decay(self, update: ParamUpdate) -> tuple[float, float]:
        decay = 0.0 if update.parameter in self._undecayed else update.group.options["weight_decay"]
        return 1 - update.rate * decay, 0.0
