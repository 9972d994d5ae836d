"""Adam and AdamW. Each parameter has two moments and the powers beta ** (t + 1) after its t updates."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainref.device import Device
from trainref.device.base import AdamUpdate
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.optimizer.groups import Parameters
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.optimizer import Optimizer, ParamUpdate
from trainref.optimizer.sharding import MASTER, Slots
from trainref.optimizer.tuner import KernelTuner
from trainref.tensor import Tensor, to_tensor
from trainref.tensor.core import tick


class Adam(Optimizer):
    """Adam. `weight_decay` adds that multiple of the weight to the gradient.

    With `multi_precision`, half-precision parameters have float32 master weights. Moments are never half.
    """

    _kind = "Adam"
    _tensor_slots = ("moment1", "moment2")
    _number_slots = ("beta1_power", "beta2_power")
    # With decoupled decay, the parameters that are spared it.
    _undecayed: set[Tensor] | None = None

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

    def _update_directly(self, base_rate: float, gradients: Mapping[Tensor, Tensor]) -> bool:
        if self._sharding.is_sharded or not self._tuner.is_settled_on_compiled():
            return False
        updates, stepped, undecayed = [], [], self._undecayed or ()
        for group in self._groups:
            options = group.options
            rate, known = base_rate * options["learning_rate"], None
            for parameter in group.parameters:
                if (gradient := gradients.get(parameter)) is None:
                    continue
                if "moment1" not in (slots := self._slots[parameter]) or MASTER in slots:
                    return False
                arrays = parameter.array, gradient.array, slots["moment1"].array, slots["moment2"].array
                # Parameters' scalars differ only if some have missed steps, or are spared the decay.
                if (own := (slots["beta1_power"], slots["beta2_power"], parameter in undecayed)) != known:
                    known, scalars = own, self._scalars(parameter, slots, options, rate)
                updates.append(arrays + scalars)
                stepped.append((parameter, slots, options))
        if not self._tuner.run_compiled(updates):
            return False
        now = tick()
        for parameter, slots, options in stepped:
            slots["beta1_power"] *= options["beta1"]
            slots["beta2_power"] *= options["beta2"]
            parameter.last_write[0] = now
        return True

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
        arrays = weight, update.gradient, slots["moment1"].array, slots["moment2"].array
        scalars = self._scalars(update.parameter, slots, options, update.rate)
        return AdamUpdate._make((*arrays, *scalars, update.rounded))

    def _scalars(
        self, parameter: Tensor, slots: Slots, options: dict[str, Any], rate: float
    ) -> tuple[float, ...]:
        """Those of an `AdamUpdate`."""
        correction = math.sqrt(1 - slots["beta2_power"])
        step_size, epsilon = rate * correction / (1 - slots["beta1_power"]), options["epsilon"] * correction
        shrink, decay = 1.0, options["weight_decay"]
        if self._undecayed is not None:
            shrink, decay = 1 - rate * (0.0 if parameter in self._undecayed else decay), 0.0
        return options["beta1"], options["beta2"], step_size, epsilon, shrink, decay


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
