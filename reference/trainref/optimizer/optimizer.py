"""The base optimizer: parameter groups, clipping, the learning rate, and all-or-nothing state loading.

A half-precision parameter is trained through a float32 master weight; `AdamUpdate` says how. The state is as
in state_reader.py, with "LR_Scheduler" if there is a schedule, or "learning_rate" if `set_lr` was called.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trainref import arguments
from trainref.device import Array, Device, device_of, is_half, to_device
from trainref.device.dtypes import float32
from trainref.device.heap import keep_freed_memory
from trainref.nn.state import array_of, raise_mismatches
from trainref.optimizer.fingerprints import Fingerprinter, repacked
from trainref.optimizer.groups import Parameters, ParamGroup, make_groups
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.matching import Match, Matcher, state_names
from trainref.optimizer.sharding import MASTER, LocalShard, Sharding, Slots
from trainref.optimizer.state_reader import FORMAT, LoadedState, StateReader
from trainref.tensor import Tensor, autocast, capturing, creation
from trainref.tensor.core import GradientReducer
from trainref.tensor.dispatch import common_device
from trainref.tensor.grad_mode import mode

_SCHEDULE = "LR_Scheduler"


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


class Optimizer:
    """The base of SGD, Adam and AdamW."""

    _kind: ClassVar[str]
    _tensor_slots: ClassVar[tuple[str, ...]] = ()
    _number_slots: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        parameters: Parameters | None,
        multi_precision: bool = True,
        **defaults: Any,
    ) -> None:
        self._multi_precision = arguments.flag("multi_precision", multi_precision)
        self._schedule = learning_rate if isinstance(learning_rate, LRScheduler) else None
        self._given_rate = 0.0 if self._schedule else arguments.number("learning_rate", learning_rate)
        self._set_rate: float | None = None
        self._groups = make_groups(parameters, defaults)
        tensors = [parameter for group in self._groups for parameter in group.parameters]
        self._parameters = dict(zip(state_names(tensors), tensors, strict=True))
        self._slots: dict[Tensor, Slots] = {parameter: {} for parameter in tensors}
        self._sharding = Sharding()
        self._given_shards: list[LocalShard] | None = None
        # A loaded state whose match the weights have yet to confirm.
        self._unconfirmed: tuple[Matcher, Match] | None = None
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
        self._set_rate = arguments.number("the learning rate", value)

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Drop the gradients. With `set_to_zero` they become zeros, on which a step still acts."""
        for parameter in self._slots:
            parameter.clear_grad(set_to_zero)

    clear_gradients = clear_grad

    def step(self) -> None:
        """Update each trainable parameter that has a gradient. The gradients are left as they are."""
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
        gradients = self._clipped_gradients()
        if not gradients:
            return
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
        self._sharding.after_step(gradients)
        for reducer in reducers:
            reducer.after_step(gradients)

    def minimize(self, loss: Tensor) -> None:
        """Run `loss.backward()` unless it has run, and then `step()`. In `program_guard`, at each run."""
        if self._sharding.is_sharded:
            raise RuntimeError("a sharded optimizer has no minimize(); call backward() and optimizer.step()")
        if (recorder := capturing.current.recorder) is not None and recorder.is_building:
            recorder.add_objective(loss, list(self._slots), self.step)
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

    def _clipped_gradients(self) -> dict[Tensor, Tensor]:
        # Groups with one clip are clipped together: the global norm is over all of them.
        by_clip: dict[Any, list[tuple[Tensor, Tensor]]] = {}
        for group in self._groups:
            pairs = by_clip.setdefault(group.options["grad_clip"], [])
            for parameter in group.parameters:
                if parameter.grad is not None and not parameter.stop_gradient:
                    pairs.append((parameter, parameter.grad))
        gradients: dict[Tensor, Tensor] = {}
        for clip, pairs in by_clip.items():
            if clip and pairs:
                with autocast.using(None):
                    gradients.update(self._sharding.clipped(clip, _widened(pairs)))
            else:
                gradients.update(pairs)
        return gradients

    # State

    def state_dict(self) -> dict[str, Any]:
        """Return all that the next step depends on, besides the constructor's arguments. Tensors are live."""
        self._match_again()
        slots = self._full_slots() if self._given_shards is None else self._local_slots(self._given_shards)
        entries = {name: {"shape": each.shape, **slots[each]} for name, each in self._parameters.items()}
        masters = {name: entry.pop(MASTER) for name, entry in entries.items() if MASTER in entry}
        state: dict[str, Any] = {"format": FORMAT, "optimizer": self._kind, "parameters": entries}
        if masters:
            state["master_weights"] = masters
        if any(slots.values()) and (fingerprints := self._fingerprint_state()):
            state["weight_samples"] = fingerprints
        if self._schedule is not None:
            state[_SCHEDULE] = self._schedule.state_dict()
        if self._set_rate is not None:
            state["learning_rate"] = self._set_rate
        return state

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise what `set_state_dict` would raise, and change nothing."""
        self._checked(state_dict)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in a state, ours or Paddle's. One that does not fit raises, and then nothing has changed."""
        slots, matcher, match = self._checked(state_dict)
        if match.warning:
            warnings.warn(match.warning, stacklevel=2)
        if not slots and self._tensor_slots:
            warnings.warn(f"the state holds no moments, so this {self._kind} starts afresh", stacklevel=2)
        copies = {parameter: self._copied(slots[name], parameter) for parameter, name in match.names.items()}
        if self._schedule is not None:
            self._schedule.set_state_dict(state_dict[_SCHEDULE])
        self._slots = {parameter: copies.get(parameter, {}) for parameter in self._slots}
        self._unconfirmed = None if match.is_final else (matcher, match)
        self._set_rate = float(state_dict["learning_rate"]) if "learning_rate" in state_dict else None

    def _checked(self, state: Mapping[str, Any]) -> LoadedState:
        arguments.check_type("an optimizer's state", state, Mapping)
        reader = StateReader(self._kind, self._parameters, self._tensor_slots, self._number_slots)
        load = reader.read({key: value for key, value in state.items() if key != _SCHEDULE})
        if not load.slots and self._tensor_slots and any(self._slots.values()):
            raise ValueError(
                f"the state is empty, but this {self._kind} has taken steps; it would lose its moments"
            )
        if "learning_rate" in state:
            arguments.number("the state's learning_rate", state["learning_rate"])
        problems = []
        if _SCHEDULE in state and self._schedule is None:
            problems.append("it holds a learning-rate schedule, but the optimizer has a fixed rate")
        if _SCHEDULE not in state and self._schedule is not None:
            problems.append("it holds no learning-rate schedule, but the optimizer has one")
        raise_mismatches(problems, f"this {self._kind}")
        if self._schedule is not None:
            self._schedule.check_state_dict(state[_SCHEDULE])
        return load

    def _match_again(self) -> None:
        """Reassign the loaded slots, if weights that were loaded after them show a different match."""
        if self._unconfirmed is None:
            return
        matcher, earlier = self._unconfirmed
        match = matcher.match(self._parameters)
        if match.names != earlier.names:
            full = self._full_slots()
            slots = {name: full[parameter] for parameter, name in earlier.names.items()}
            self._slots |= {each: self._copied(slots[name], each) for each, name in match.names.items()}
        self._unconfirmed = None if match.is_final and not match.error else (matcher, match)

    def _confirm_match(self) -> None:
        self._match_again()
        if self._unconfirmed is not None:
            _, match = self._unconfirmed
            if match.error:
                raise ValueError(f"this {self._kind} takes no step on the loaded state: it {match.error}")
            if match.late_warning:
                warnings.warn(match.late_warning, stacklevel=3)
        self._unconfirmed = None

    def _fingerprint_state(self) -> dict[str, Any] | None:
        if self._unconfirmed is not None:
            # The weights may not be loaded yet, so the slots keep the fingerprints that they came with.
            matcher, match = self._unconfirmed
            if fingerprints := matcher.fingerprints():
                saved = {name: match.names[tensor] for name, tensor in self._parameters.items()}
                return repacked(
                    {name: fingerprints[old] for name, old in saved.items() if old in fingerprints}
                )
        return self._fingerprinter.state()

    @functools.cached_property
    def _fingerprinter(self) -> Fingerprinter:
        return Fingerprinter(self._parameters)

    def _full_slots(self) -> Mapping[Tensor, Slots]:
        return self._sharding.full_slots(self._slots, (*self._tensor_slots, MASTER))

    def _local_slots(self, given: list[LocalShard]) -> Mapping[Tensor, Slots]:
        local = {parameter: dict(slots) for parameter, slots in self._slots.items()}
        for parameter, slots in local.items():
            start = self._sharding.local_span(parameter).start
            for name in slots.keys() - self._number_slots:
                slots[name] = LocalShard(parameter.shape, start, slots[name].array)
                given.append(slots[name])
        return local

    @contextlib.contextmanager
    def _giving_local_shards(self, given: list[LocalShard]) -> Iterator[None]:
        """Inside, a sharded `state_dict` gathers nothing: each slot is a `LocalShard`, noted in `given`."""
        self._given_shards = given if self._sharding.is_sharded else None
        try:
            yield
        finally:
            self._given_shards = None

    def _shard(self, sharding: Sharding) -> None:
        """Keep only this rank's part of the state from here on."""
        self._match_again()  # the ranks have had equal weights only since the wrapping
        self._sharding = sharding
        self._slots = {parameter: self._copied(slots, parameter) for parameter, slots in self._slots.items()}

    def _copied(self, slots: Slots, parameter: Tensor) -> Slots:
        def own_copy(full: Any) -> Tensor:
            if isinstance(full, LocalShard):  # it was read for this optimizer, so it needs no copy
                if self._sharding.local_span(parameter) != slice(full.start, full.start + full.values.size):
                    raise ValueError(f"the state holds another part of {parameter.name} than this rank's")
                values = full.values.reshape((1,) * parameter.ndim + (full.values.size,))
                return Tensor(to_device(values, device_of(parameter.array)))
            part = self._sharding.local_shard(parameter, array_of(full))
            return creation.to_tensor(part, place=device_of(parameter.array).place)

        return {
            name: float(value) if name in self._number_slots else own_copy(value)
            for name, value in slots.items()
        }


def _widened(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Scaled down in half precision, small gradients would become zero."""
    return [
        (parameter, Tensor(gradient.array.astype(float32)) if is_half(gradient.dtype) else gradient)
        for parameter, gradient in pairs
    ]
