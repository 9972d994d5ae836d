"""The base optimizer: parameter groups, clipping, the learning rate and the step.

A half-precision parameter is trained through a float32 master weight; `AdamUpdate` says how.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainref import arguments
from trainref.device import Array, Device, device_of, to_device
from trainref.device.dtypes import float32
from trainref.device.heap import keep_freed_memory
from trainref.optimizer.groups import Parameters, ParamGroup, make_groups
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.sharding import MASTER
from trainref.optimizer.state import OptimizerState
from trainref.tensor import Tensor, autocast, capturing
from trainref.tensor.core import GradientReducer
from trainref.tensor.dispatch import common_device
from trainref.tensor.grad_mode import mode


class ParamUpdate(NamedTuple):
    """One parameter's part in a step. `weight` and `gradient` are contiguous, and in the working dtype.

    If `weight` is a master, `rounded` is the parameter, contiguous too, and the gradient may be in its dtype.
    """

    parameter: Tensor
    stored: Array  # the parameter's own memory, to which the result is copied if need be
    weight: Array
    gradient: Array
    rate: float
    group: ParamGroup
    rounded: Array | None


class Optimizer(OptimizerState):
    """The base of SGD, Adam and AdamW."""

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        parameters: Parameters | None,
        multi_precision: bool = True,
        **defaults: Any,
    ) -> None:
        self._multi_precision = arguments.flag("multi_precision", multi_precision)
        schedule = learning_rate if isinstance(learning_rate, LRScheduler) else None
        self._given_rate = 0.0 if schedule else arguments.number("learning_rate", learning_rate)
        self._groups = make_groups(parameters, defaults)
        super().__init__(schedule, [parameter for group in self._groups for parameter in group.parameters])
        keep_freed_memory()

    def get_lr(self) -> float:
        """Return the rate that the next step will use."""
        if self._schedule is not None:
            return float(self._schedule())
        return self._given_rate if self._set_rate is None else self._set_rate

    def set_lr(self, value: float) -> None:
        """Change the rate. Unlike the constructor's, this rate becomes part of the state."""
        if self._schedule is not None:
            raise RuntimeError("the rate comes from a schedule and cannot be set; step the schedule instead")
        if not capturing.defer(Optimizer.set_lr, self, value, changes=((Optimizer, "_set_rate"),)):
            self._set_rate = arguments.number("the learning rate", value)

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Drop the gradients. With `set_to_zero` they become zeros, on which a step still acts."""
        if capturing.defer(Optimizer.clear_grad, self, set_to_zero, changes=capturing.GRADIENTS):
            return
        for parameter in self._slots:
            if set_to_zero:
                parameter.clear_grad(set_to_zero)
            else:
                parameter.grad = None

    clear_gradients = clear_grad

    def step(self) -> None:
        """Update each trainable parameter that has a gradient. The gradients are left as they are."""
        if capturing.current.recorder is not None:
            if capturing.defer(OWN_STEP, self, changes=STEP_CHANGES):
                return
            capturing.refuse("an optimizer's step()")
        if self._unconfirmed is not None:
            self._confirm_match()
        base_rate = self.get_lr()
        if mode.scaler is None:
            reducers = self._reduce_gradients()
        else:
            with np.errstate(all="ignore"):
                reducers = self._reduce_gradients()
            if not mode.scaler._allows_step(self, reducers):
                return
        gradients = {
            each: each.grad for each in self._slots if each.grad is not None and not each.stop_gradient
        }
        if not gradients:
            return
        changed = self._apply(base_rate, gradients)
        self._sharding.after_step(changed)
        for reducer in reducers:
            reducer.after_step(changed)

    def _apply(self, base_rate: float, gradients: Mapping[Tensor, Tensor]) -> Collection[Tensor]:
        """Clip the gradients, and update their parameters. It changes no gradient, and keeps none."""
        gradients = self._clipped(gradients)
        if not gradients or self._update_directly(base_rate, gradients):
            return gradients
        device = common_device([*gradients, *gradients.values()], "the parameters and their gradients")
        device.raise_async_error()
        updates = [
            self._prepare_update(
                parameter, gradients[parameter], base_rate * group.options["learning_rate"], group
            )
            for group in self._groups
            for parameter in group.parameters
            if parameter in gradients
        ]
        self._update(updates, device)
        for update in updates:
            written = update.weight if update.rounded is None else update.rounded
            if written is not update.stored:
                update.stored[...] = written
            update.parameter.mark_written()
        return gradients

    def _update_directly(self, base_rate: float, gradients: Mapping[Tensor, Tensor]) -> bool:
        """Take the step if no array needs preparing, as is usual, and say whether it was taken."""
        return False

    def minimize(self, loss: Tensor) -> None:
        """Run `loss.backward()` unless it has run, and then `step()`. In `program_guard`, at each run."""
        if self._sharding.is_sharded:
            raise RuntimeError("a sharded optimizer has no minimize(); call backward() and optimizer.step()")
        if (recorder := capturing.current.recorder) is not None and recorder.is_building:
            recorder.add_objective(loss, list(self._slots), self.step)
            return
        if capturing.defer(Optimizer.minimize, self, loss, changes=STEP_CHANGES):
            return
        if loss.node is None or not loss.node.has_run_backward:
            loss.backward()
        self.step()

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self._slots if each.grad is not None and not each.stop_gradient]

    def _reduce_gradients(self) -> list[GradientReducer]:
        """Finish averaging the gradients over the ranks, and return the reducers."""
        reducers = self._reducers()
        for reducer in reducers:
            reducer.before_step()
        self._sharding.before_step()
        return reducers

    def _reducers(self) -> list[GradientReducer]:
        reducers = {parameter.reducer for parameter in self._slots if not parameter.stop_gradient}
        if None in reducers and len(reducers) > 1:
            name = next(
                name for name, each in self._parameters.items() if not (each.reducer or each.stop_gradient)
            )
            warnings.warn(
                f"{name} is outside the DataParallel model, so each rank trains its own", stacklevel=4
            )
        return sorted(filter(None, reducers), key=lambda reducer: reducer.serial)

    def _prepare_update(
        self, parameter: Tensor, gradient: Tensor, rate: float, group: ParamGroup
    ) -> ParamUpdate:
        stored, grad = self._sharding.local_shard(parameter, parameter.array), gradient.array
        if grad.shape != stored.shape:
            is_shard = parameter.reducer is not None and gradient.ndim > parameter.ndim
            hint = ". It is this rank's shard, which only the sharded optimizer can use" if is_shard else ""
            raise ValueError(
                f"{parameter.name}'s gradient has shape {gradient.shape}; expected {list(stored.shape)}{hint}"
            )
        dtype = stored.dtype
        weight, rounded = stored.astype(dtype, order="C", copy=False), None
        if dtype.itemsize != 2 or not self._multi_precision:
            if MASTER in self._slots[parameter]:
                del self._slots[parameter][MASTER]
            if dtype.itemsize == 2:
                weight, dtype = weight.astype(float32), float32
        else:
            weight, rounded = self._master(parameter, stored), weight
            dtype = dtype if grad.dtype == dtype else float32
        grad = grad.astype(dtype, order="C", copy=False)
        return ParamUpdate._make((parameter, stored, weight, grad, rate, group, rounded))

    def _master(self, parameter: Tensor, stored: Array) -> Array:
        slots = self._slots[parameter]
        if MASTER not in slots:
            slots[MASTER] = Tensor(stored.astype(float32, order="C"))
        elif type(slots[MASTER].array) is not type(stored):  # the layer was moved after a step
            slots[MASTER] = Tensor(to_device(slots[MASTER].array, device_of(stored)))
        return slots[MASTER].array

    def _update(self, updates: Sequence[ParamUpdate], device: Device) -> None:
        """Move each `weight` in place, and round a master into `rounded`."""
        raise NotImplementedError

    def _clipped(self, gradients: Mapping[Tensor, Tensor]) -> Mapping[Tensor, Tensor]:
        for group in self._groups:
            if group.options["grad_clip"] is not None:
                break
        else:
            return gradients
        # Groups with one clip are clipped together: the global norm is over all of them.
        by_clip: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for group in self._groups:
            pairs = by_clip.setdefault(group.options["grad_clip"], [])
            pairs += [(each, gradients[each]) for each in group.parameters if each in gradients]
        clipped: dict[Tensor, Tensor] = {}
        for clip, pairs in by_clip.items():
            if clip and pairs:
                with autocast.using(None):
                    clipped.update(self._sharding.clipped(clip, _widened(pairs)))
            else:
                clipped.update(pairs)
        return clipped


# A tool may wrap `Optimizer.step`. The wrapper is then captured like any other Python, and this is deferred.
OWN_STEP = Optimizer.step
STEP_CHANGES = (*capturing.GRADIENTS, (Optimizer, "_slots"), (Optimizer, "_tuner"))


def _widened(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Scaled down in half precision, small gradients would become zero."""
    return [
        (parameter, Tensor(gradient.array.astype(float32)) if gradient.array.itemsize == 2 else gradient)
        for parameter, gradient in pairs
    ]
