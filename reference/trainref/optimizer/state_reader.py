"""Checks a saved state against an optimizer's parameters, without changing either.

trainref's state is {"format": 1, "optimizer": kind, "parameters": {name: {"shape": [...], slot: value}}}.
It may have "master_weights", a float32 tensor by name, and "weight_samples", which fingerprints.py describes.
A state with no "format" is read as Paddle's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainref.arguments import check_type
from trainref.device import DType, is_half
from trainref.device.dtypes import float32
from trainref.nn.state import mismatch, raise_mismatches
from trainref.optimizer.fingerprints import read_fingerprints
from trainref.optimizer.matching import Match, Matcher, OwnMatcher, ParamInfo
from trainref.optimizer.paddle_state import PaddleMatcher, owners, read_paddle_slots
from trainref.optimizer.sharding import MASTER, Slots
from trainref.tensor import Tensor

FORMAT = 1


def working_dtype(parameter: Tensor) -> DType:
    """Return the type in which a parameter's update is computed and its moments are kept."""
    dtype: DType = parameter.array.dtype
    return float32 if is_half(dtype) else dtype


class LoadedState(NamedTuple):
    """A state's slots by saved name, and the parameters that they belong to."""

    slots: dict[str, Slots]
    matcher: Matcher
    match: Match


@dataclass
class StateReader:
    kind: str
    parameters: Mapping[str, Tensor]
    tensor_slots: tuple[str, ...]
    number_slots: tuple[str, ...]

    def read(self, state: Mapping[str, Any]) -> LoadedState:
        """Return what a state, without its schedule, holds. Raise if it does not fit."""
        load = self._read_own(state) if "format" in state else self._read_paddle(state)
        self._refuse(
            [
                f"{name}: {problem}"
                for name, parameter in self.parameters.items()
                if parameter in load.match.names
                for problem in self._mismatches(load.slots[load.match.names[parameter]], parameter)
            ]
        )
        if load.match.is_final and load.match.error:
            self._refuse([load.match.error])
        return load

    def _refuse(self, problems: list[str]) -> None:
        raise_mismatches(problems, f"this {self.kind}")

    def _mismatches(self, slots: Slots, parameter: Tensor) -> list[str]:
        expected = [*self.tensor_slots, *self.number_slots]
        if not slots:
            return []
        if set(slots) - {MASTER} != set(expected):
            return [f"found the entries {list(slots)}; expected {expected}"]
        dtypes = dict.fromkeys(self.tensor_slots, working_dtype(parameter)) | {MASTER: float32}
        problems = [
            f"{name}: {problem}"
            for name, dtype in dtypes.items()
            if name in slots and (problem := mismatch(slots[name], parameter.shape, dtype))
        ]
        problems += [
            f"{name}: found {slots[name]!r}; expected a number in [0, 1)"
            for name in self.number_slots
            if not (isinstance(slots[name], float) and 0 <= slots[name] < 1)
        ]
        return problems

    def _read_own(self, state: Mapping[str, Any]) -> LoadedState:
        if state["format"] != FORMAT:
            raise ValueError(
                f"the optimizer's state has format {state['format']!r}, but this version of trainref reads "
                f"format {FORMAT}; a newer format needs a newer trainref"
            )
        if state.get("optimizer") != self.kind:
            raise ValueError(f"the state is from {state.get('optimizer')}, but this optimizer is {self.kind}")
        saved, masters = state.get("parameters", None), state.get("master_weights", {})
        check_type("the state's 'parameters'", saved, Mapping)
        check_type("the state's 'master_weights'", masters, Mapping)
        if len(saved) != len(self.parameters):
            raise ValueError(
                f"the state has {len(saved)} parameters, but the optimizer has {len(self.parameters)}; "
                f"missing: {[name for name in self.parameters if name not in saved]}, "
                f"unexpected: {[name for name in saved if name not in self.parameters]}"
            )
        self._refuse([f"{key}: it has a master weight but no entry" for key in masters if key not in saved])
        fingerprints, slots, entries = read_fingerprints(state.get("weight_samples")), {}, []
        for name, entry in saved.items():
            check_type(f"the state of {name!r}", entry, Mapping)
            slots[name] = {key: value for key, value in entry.items() if key != "shape"}
            if name in masters:
                slots[name][MASTER] = masters[name]
            if not isinstance(name, str) or not isinstance(shape := entry.get("shape"), list | tuple):
                raise ValueError(f"the state's entry {name!r} needs a string as its name, and a shape")
            entries.append(ParamInfo(name, tuple(shape), fingerprints.get(name), bool(slots[name])))
        matcher = OwnMatcher(entries)
        match = matcher.match(self.parameters)
        self._refuse(
            [
                f"{name}: found shape {found}; expected {parameter.shape}"
                for name, parameter in self.parameters.items()
                if (found := list(saved[match.names[parameter]]["shape"])) != parameter.shape
            ]
        )
        return LoadedState(slots, matcher, match)

    def _read_paddle(self, state: Mapping[str, Any]) -> LoadedState:
        has_moments = bool(self.tensor_slots)
        slots = read_paddle_slots(state, self.kind, has_moments)
        own = owners(len(slots), list(self.parameters.values()), has_moments) if slots else []
        matcher = PaddleMatcher(list(slots), own)
        return LoadedState(slots, matcher, matcher.match(self.parameters))
