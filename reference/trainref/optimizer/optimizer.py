"""What all optimizers share: groups, clipping, the rate, and a state that loads whole or not at all.

The state is {"format": 1, "optimizer": kind, "parameters": {name: {"shape": [...], slot: value, ...}}}, with
"LR_Scheduler" if there is a schedule, or "learning_rate" if `set_lr` was called. A state with no "format" is
read as Paddle's.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from trainref.autograd import GradientSink
from trainref.device import Array, Device, DType, device_of, is_half
from trainref.device.dtypes import float32
from trainref.device.heap import keep_freed_memory
from trainref.optimizer.groups import Group, Parameters, make_groups
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.names import pair_names, state_names
from trainref.optimizer.sharing import Sharing, Slots
from trainref.tensor import Tensor, arguments, capturing, creation
from trainref.tensor.dispatch import common_device
from trainref.tensor.loading import array_of, misfit, refuse_misfits, require_mapping

_FORMAT = 1
_SCHEDULE = "LR_Scheduler"


@dataclass
class _Load:
    """A state that has passed all checks."""

    slots: dict[Tensor, Slots]
    learning_rate: float | None = None
    warnings: list[str] = field(default_factory=list)


def working_dtype(parameter: Tensor) -> DType:
    """Return the type in which a parameter's update is computed and its moments are kept."""
    dtype: DType = parameter.array.dtype
    return float32 if is_half(dtype) else dtype


class Change(NamedTuple):
    """One parameter's part in a step. `weight` and `gradient` are contiguous, and in the working dtype."""

    parameter: Tensor
    stored: Array  # the parameter's own memory, which `weight` is or goes back to
    weight: Array
    gradient: Array
    rate: float
    group: Group


class Optimizer:
    """The base of SGD, Adam and AdamW."""

    _kind: ClassVar[str]
    _tensor_slots: ClassVar[tuple[str, ...]] = ()
    _number_slots: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, learning_rate: float | LRScheduler, parameters: Parameters | None, **defaults: Any
    ) -> None:
        self._schedule = learning_rate if isinstance(learning_rate, LRScheduler) else None
        self._given_rate = 0.0 if self._schedule else arguments.number("learning_rate", learning_rate)
        self._set_rate: float | None = None
        self._groups = make_groups(parameters, defaults)
        tensors = [parameter for group in self._groups for parameter in group.parameters]
        self._parameters = dict(zip(state_names(tensors), tensors, strict=True))
        self._slots: dict[Tensor, Slots] = {parameter: {} for parameter in tensors}
        self._sharing = Sharing()
        keep_freed_memory()

    def get_lr(self) -> float:
        """Return the rate that the next step will use."""
        if self._schedule is not None:
            return float(self._schedule())
        return self._given_rate if self._set_rate is None else self._set_rate

    def set_lr(self, value: float) -> None:
        """Change the rate. Unlike the constructor's, this rate becomes part of the state."""
        if self._schedule is not None:
            raise RuntimeError(
                "the rate comes from a schedule, so it cannot be set; step the schedule instead"
            )
        self._set_rate = arguments.number("the learning rate", value)

    def clear_grad(self, set_to_zero: bool = False) -> None:
        """Drop the gradients. With `set_to_zero` they become zeros, on which a step still acts."""
        for parameter in self._slots:
            parameter.clear_grad(set_to_zero)

    clear_gradients = clear_grad

    def step(self) -> None:
        """Update each trainable parameter that has a gradient. The gradients are left as they are."""
        capturing.refuse("an optimizer's step()")
        base_rate = self.get_lr()
        sinks = self._sinks()
        for sink in sinks:
            sink.before_step()
        self._sharing.before_step()
        gradients = self._clipped_gradients()
        if not gradients:
            return
        device = common_device([*gradients, *gradients.values()], "the parameters and their gradients")
        device.raise_late_error()
        changes = [
            self._change(parameter, gradients[parameter], base_rate * group.options["learning_rate"], group)
            for group in self._groups
            for parameter in group.parameters
            if parameter in gradients
        ]
        self._update(changes, device)
        for change in changes:
            if change.weight is not change.stored:
                change.stored[...] = change.weight
            change.parameter.mark_written()
        self._sharing.after_step(gradients)
        for sink in sinks:
            sink.after_step(gradients)

    def minimize(self, loss: Tensor) -> None:
        """Run `loss.backward()` unless it has run, and then `step()`. In `program_guard`, at each run."""
        if self._sharing.is_sharded:
            raise RuntimeError("a sharded optimizer has no minimize(); call backward() and optimizer.step()")
        if (recorder := capturing.current.recorder) is not None and recorder.is_building:
            recorder.program.objectives.append((recorder.name_of(loss), self))
            return
        if loss.node is None or not loss.node.has_run_backward:
            loss.backward()
        self.step()

    def _sinks(self) -> list[GradientSink]:
        sinks = {parameter.sink for parameter in self._slots if not parameter.stop_gradient}
        if None in sinks and len(sinks) > 1:
            name = next(
                name
                for name, each in self._parameters.items()
                if each.sink is None and not each.stop_gradient
            )
            warnings.warn(
                f"{name} is outside the DataParallel model, so each rank trains its own", stacklevel=3
            )
        return sorted(filter(None, sinks), key=lambda sink: sink.serial)

    def _change(self, parameter: Tensor, gradient: Tensor, rate: float, group: Group) -> Change:
        stored, dtype = self._sharing.own_part(parameter, parameter.array), working_dtype(parameter)
        if gradient.array.shape != stored.shape:
            is_share = parameter.sink is not None and gradient.ndim > parameter.ndim
            hint = ". It is this rank's share, which only the sharded optimizer can use" if is_share else ""
            raise ValueError(
                f"{parameter.name}'s gradient has shape {gradient.shape}; expected {list(stored.shape)}{hint}"
            )
        weight = stored.astype(dtype, order="C", copy=False)
        return Change(
            parameter, stored, weight, gradient.array.astype(dtype, order="C", copy=False), rate, group
        )

    def _update(self, changes: Sequence[Change], device: Device) -> None:
        """Move each `weight` in place."""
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
            gradients.update(self._sharing.clipped(clip, pairs) if clip and pairs else pairs)
        return gradients

    # State

    def state_dict(self) -> dict[str, Any]:
        """Return all that the next step depends on, besides the constructor's arguments. Tensors are live."""
        slots = self._sharing.whole_slots(self._slots, self._tensor_slots)
        entries = {
            name: {"shape": tensor.shape, **slots[tensor]} for name, tensor in self._parameters.items()
        }
        state: dict[str, Any] = {"format": _FORMAT, "optimizer": self._kind, "parameters": entries}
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
        load = self._checked(state_dict)
        for message in load.warnings:
            warnings.warn(message, stacklevel=2)
        copies = {parameter: self._copied(slots, parameter) for parameter, slots in load.slots.items()}
        if self._schedule is not None:
            self._schedule.set_state_dict(state_dict[_SCHEDULE])
        self._slots = {parameter: copies.get(parameter, {}) for parameter in self._slots}
        self._set_rate = load.learning_rate

    def _share(self, sharing: Sharing) -> None:
        """Keep, from now on, only what `sharing` says is ours."""
        self._sharing = sharing
        self._slots = {parameter: self._copied(slots, parameter) for parameter, slots in self._slots.items()}

    def _copied(self, slots: Slots, parameter: Tensor) -> Slots:
        def own_copy(whole: Any) -> Tensor:
            part = self._sharing.own_part(parameter, array_of(whole))
            return creation.to_tensor(part, place=device_of(parameter.array).place)

        return {
            name: own_copy(value) if name in self._tensor_slots else float(value)
            for name, value in slots.items()
        }

    def _checked(self, state: Mapping[str, Any]) -> _Load:
        require_mapping(state, "an optimizer's state")
        rest = {key: value for key, value in state.items() if key != _SCHEDULE}
        load = self._read_own(rest) if "format" in state else self._read_paddle(rest)
        problems = [
            f"{name}: {problem}"
            for name, parameter in self._parameters.items()
            for problem in self._misfits(load.slots.get(parameter, {}), parameter)
        ]
        if _SCHEDULE in state and self._schedule is None:
            problems.append("it holds a learning-rate schedule, but the optimizer has a fixed rate")
        if _SCHEDULE not in state and self._schedule is not None:
            problems.append("it holds no learning-rate schedule, but the optimizer has one")
        refuse_misfits(problems, f"this {self._kind}")
        if self._schedule is not None:
            self._schedule.check_state_dict(state[_SCHEDULE])
        return load

    def _misfits(self, slots: Slots, parameter: Tensor) -> list[str]:
        expected = [*self._tensor_slots, *self._number_slots]
        if not slots:
            return []
        if set(slots) != set(expected):
            return [f"found the entries {list(slots)}; expected {expected}"]
        problems = [
            f"{name}: {problem}"
            for name in self._tensor_slots
            if (problem := misfit(slots[name], parameter.shape, working_dtype(parameter)))
        ]
        problems += [
            f"{name}: found {slots[name]!r}; expected a number in [0, 1)"
            for name in self._number_slots
            if not (isinstance(slots[name], float) and 0 <= slots[name] < 1)
        ]
        return problems

    def _read_own(self, state: Mapping[str, Any]) -> _Load:
        if state["format"] != _FORMAT:
            raise ValueError(
                f"the optimizer's state has format {state['format']!r}, but this version of trainref reads "
                f"format {_FORMAT}; a newer format needs a newer trainref"
            )
        if state.get("optimizer") != self._kind:
            raise ValueError(
                f"the state is from {state.get('optimizer')}, but this optimizer is {self._kind}"
            )
        entries = state.get("parameters", None)
        require_mapping(entries, "the state's 'parameters'")
        if len(entries) != len(self._parameters):
            raise ValueError(
                f"the state has {len(entries)} parameters, but the optimizer has {len(self._parameters)}; "
                f"missing: {[name for name in self._parameters if name not in entries]}, "
                f"unexpected: {[name for name in entries if name not in self._parameters]}"
            )
        load = _Load({})
        if "learning_rate" in state:
            load.learning_rate = arguments.number("the state's learning_rate", state["learning_rate"])
        pairs = pair_names(list(self._parameters), list(entries))
        problems = []
        for name, parameter in self._parameters.items():
            entry = entries[pairs[name]]
            require_mapping(entry, f"the state of {pairs[name]!r}")
            if entry.get("shape") not in (parameter.shape, tuple(parameter.shape)):
                problems.append(f"{name}: found shape {entry.get('shape')}; expected {parameter.shape}")
            load.slots[parameter] = {key: value for key, value in entry.items() if key != "shape"}
        refuse_misfits(problems, f"this {self._kind}")
        if renamed := [f"{saved} -> {name}" for name, saved in pairs.items() if name != saved]:
            load.warnings.append(
                f"the state names parameters differently; matched in order: {', '.join(renamed)}"
            )
        return load

    def _read_paddle(self, state: Mapping[str, Any]) -> _Load:
        if state:
            return _Load(self._paddle_slots(state))
        if any(self._slots.values()):
            raise ValueError(
                f"the state is empty, but this {self._kind} has taken steps; it would lose its moments"
            )
        emptiness = f"the state holds no moments, so this {self._kind} starts afresh"
        return _Load({}, warnings=[emptiness] if self._tensor_slots else [])

    def _paddle_slots(self, state: Mapping[str, Any]) -> dict[Tensor, Slots]:
        """Return the slots in a state that Paddle's optimizer of this kind wrote."""
        raise ValueError(f"the state is not from {self._kind}: it has the key {next(iter(state))!r}")
