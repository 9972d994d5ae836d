"""An optimizer's parameters and state, and all-or-nothing loading of that state.

The state is as in state_reader.py, with "LR_Scheduler" if there is a schedule, or "learning_rate" if `set_lr`
was called.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from trainref import arguments
from trainref.device import device_of, to_device
from trainref.nn.state import array_of, raise_mismatches
from trainref.optimizer.fingerprints import Fingerprinter, repacked
from trainref.optimizer.lr import LRScheduler
from trainref.optimizer.matching import Match, Matcher, state_names
from trainref.optimizer.sharding import MASTER, LocalShard, Sharding, Slots
from trainref.optimizer.state_reader import FORMAT, LoadedState, StateReader
from trainref.tensor import Tensor, creation

_SCHEDULE = "LR_Scheduler"


class OptimizerState:
    """The part of `Optimizer` that takes no steps."""

    _kind: ClassVar[str]
    _tensor_slots: ClassVar[tuple[str, ...]] = ()
    _number_slots: ClassVar[tuple[str, ...]] = ()

    def __init__(self, schedule: LRScheduler | None, tensors: Sequence[Tensor]) -> None:
        self._schedule = schedule
        self._set_rate: float | None = None
        self._parameters = dict(zip(state_names(tensors), tensors, strict=True))
        self._slots: dict[Tensor, Slots] = {parameter: {} for parameter in tensors}
        self._sharding = Sharding()
        self._given_shards: list[LocalShard] | None = None
        # A loaded state whose match the weights have yet to confirm.
        self._unconfirmed: tuple[Matcher, Match] | None = None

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
