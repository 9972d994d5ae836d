"""The job's training state at one moment: which objects hold it, and a fingerprint of each value."""

from __future__ import annotations

import math
import operator
import sys
from collections import Counter
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from . import generators, search
from .framework import Framework
from .search import Found

Values = dict[str, Any]
_MAX_FIELDS = 64
_MAX_TENSORS = 4096
_MIN_COSINE = 0.9


class Inventory:
    """It refers to the job's objects, so it must not outlive the hook that made it."""

    def __init__(self, framework: Framework, made: list[tuple[Any, str]]) -> None:
        """`made` has objects that no variable may lead to, each with the line that made it."""
        self._framework = framework
        leaves = (framework.tensor, framework.optimizer, *generators.classes())
        self._found = search.held_by_script(leaves)
        self._places = {id(value): place for value, place in made}
        named, counts = {id(each.value) for each in self._found}, Counter[str]()
        for value, _ in made:
            if id(value) not in named:
                kind = type(value).__name__
                counts[kind] += 1
                self._found.append(Found(f"<{kind} {counts[kind]}>", value, sys.maxsize, None))
        self.work = len(self._found) // 4
        """In units of one tensor's fingerprint."""
        self.holders: dict[str, dict[str, Any]] = {}
        """A description of each object that has been read, by name."""

    def of_class(self, classes: type | tuple[type, ...]) -> list[Found]:
        return [each for each in self._found if issubclass(type(each.value), classes)]

    def generators(self) -> dict[str, Any]:
        found = generators.shared()
        for each in self.of_class(generators.classes()):
            if not any(each.value is other for other in found.values()):
                self._describe(each, "generator")
                self.holders[each.name]["getter"] = generators.getter(each.value)
                found[each.name] = each.value
        default = getattr(sys.modules.get("torch"), "default_generator", None)
        return {name: each for name, each in found.items() if each is not default}

    def read(self, with_weights: bool) -> dict[str, Values]:
        """Each holder's values. Without weights, it leaves out what a forward pass does not change."""
        framework, state = self._framework, dict[str, Values]()
        optimizers = self.of_class(framework.optimizer)
        trained = [each for found in optimizers for each in framework.parameters(found.value)]
        seen = {id(each) for each in trained}
        tensors = self._read_modules(state, seen, with_weights)
        for each in optimizers:
            self._describe(each, "optimizer")
            state[each.name] = self._optimizer(each.value, tensors, with_weights)
        self._read_schedulers(state)
        for each in self.of_class(framework.scalers):
            if fields := framework.scaler_fields(each.value):
                self._describe(each, "scaler")
                state[each.name] = {f"field:{name}": self._value(value) for name, value in fields.items()}
        if with_weights:
            self._read_others(state, trained, tensors)
        self.work += sum(map(len, state.values()))
        return state

    def numbers(self) -> Values:
        return search.numbers(self._found)

    def _describe(self, found: Found, kind: str) -> None:
        place = self._places.get(id(found.value)) or found.place
        description = {"kind": kind, "type": type(found.value).__name__, "place": place}
        self.holders.setdefault(found.name, {}).update(description)

    def _read_modules(
        self, state: dict[str, Values], trained: set[int], with_weights: bool
    ) -> dict[int, Any]:
        """Return their tensors by id. One that several modules share goes to the largest."""
        framework, tensors = self._framework, dict[int, Any]()
        modules = self.of_class(framework.module)
        inner = {id(x) for each in modules for x in _submodules(each.value, framework.module)}
        members = [
            (each, list(framework.members(each.value))) for each in modules if id(each.value) not in inner
        ]
        for found, own in sorted(members, key=lambda each: -len(each[1])):
            values: Values = {}
            for role, name, tensor in own:
                if id(tensor) not in tensors:
                    tensors[id(tensor)] = tensor
                    role = "untrained" if role == "parameter" and id(tensor) not in trained else role
                    if with_weights or role in ("buffer", "unsaved"):
                        values[f"{role}:{name}"] = framework.fingerprint(tensor)
            if own:
                values["mode:training"] = search.attributes(found.value).get("training")
                is_trained = any(id(tensor) in trained for _, _, tensor in own)
                self._describe(found, "model" if is_trained else "module")
                state[found.name] = values
        return tensors

    def _optimizer(self, optimizer: Any, tensors: dict[int, Any], with_weights: bool) -> Values:
        framework = self._framework
        values = {f"rate:{name}": value for name, value in self._flat(framework.rates(optimizer))}
        for index, parameter in enumerate(framework.parameters(optimizer) if with_weights else ()):
            for name, value in self._flat(framework.slots(optimizer, parameter)):
                values[f"slot:{index}.{name}"] = value
            if id(parameter) not in tensors:
                values[f"parameter:{index}"] = framework.fingerprint(parameter)
        return values

    def _read_schedulers(self, state: dict[str, Values]) -> None:
        classes = self._framework.schedulers
        schedulers = self.of_class(classes)
        inner = {id(x) for each in schedulers for x in search.attributes(each.value).get("_schedulers", ())}
        for each in schedulers:
            if id(each.value) not in inner and not _is_constant(each.value):
                fields = _public(each.value)
                for index, part in enumerate(search.attributes(each.value).get("_schedulers", ())):
                    fields[f"schedulers.{index}"] = _public(part)
                self._describe(each, "scheduler")
                state[each.name] = {f"field:{name}": value for name, value in self._flat(fields)}

    def _read_others(self, state: dict[str, Values], trained: list[Any], tensors: dict[int, Any]) -> None:
        """Copies of the weights outside modules, and the script's own objects that have a state_dict."""
        framework = self._framework
        live = [*trained, *tensors.values(), *(each.grad for each in trained if each.grad is not None)]
        taken = set(map(framework.address, live))
        shapes = Counter(tuple(each.shape) for each in trained)
        # A small tensor may have a parameter's shape by chance, so a copy must cover half of the weights.
        needed = sum(math.prod(shape) * count for shape, count in shapes.items()) / 2
        classes = (framework.module, framework.optimizer, *framework.schedulers, *framework.scalers)
        for found in self._found:
            kind = type(found.value)
            if found.depth > 2 or issubclass(kind, classes):
                continue
            copies = {
                name: x for name, x in self._tensors_in(found.value) if framework.address(x) not in taken
            }
            common = Counter(tuple(each.shape) for each in copies.values()) & shapes
            is_copy = sum(math.prod(shape) * count for shape, count in common.items()) >= needed > 0
            if is_copy and 2 * sum(common.values()) >= max(len(copies), len(trained)):
                taken.update(map(framework.address, copies.values()))
                self._describe(found, "copy")
                self.holders[found.name]["is_near_weights"] = self._is_near(list(copies.values()), trained)
                state[found.name] = {
                    f"untrained:{name}": framework.fingerprint(x) for name, x in copies.items()
                }
            has_state = any("state_dict" in vars(base) for base in kind.__mro__)
            if has_state and (found.name in state or search.is_scripts_class(kind)):
                self._describe(found, "average" if found.name in state else "object")
                fields = {f"field:{name}": value for name, value in self._flat(_public(found.value), depth=1)}
                state[found.name] = state.get(found.name, {}) | fields

    def _is_near(self, copies: list[Any], trained: list[Any]) -> bool:
        """Whether the largest points the same way as a parameter. An average does; a gradient does not."""
        largest = max(copies, key=lambda each: math.prod(each.shape))
        ours = self._framework.sample(largest)
        for theirs in (self._framework.sample(each) for each in trained if each.shape == largest.shape):
            product = sum(map(operator.mul, ours, theirs))
            if product > _MIN_COSINE * math.hypot(*ours) * math.hypot(*theirs):
                return True
        return False

    def _tensors_in(self, value: Any) -> Iterator[tuple[str, Any]]:
        """In a tensor, a collection of tensors, or an object that has such collections."""
        tensor = self._framework.tensor
        if issubclass(type(value), tensor):
            yield "", value
        is_collection = search.items(value, 0) is not None
        for name, each in [("", value)] if is_collection else list(search.attributes(value).items()):
            if any(issubclass(type(first), tensor) for _, first in search.items(each, 1) or ()):
                for key, item in search.items(each, _MAX_TENSORS) or ():
                    if issubclass(type(item), tensor):
                        yield f"{name}.{key}".lstrip("."), item

    def _flat(self, value: Any, name: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
        if (entries := search.items(value, _MAX_FIELDS)) is None:
            if (plain := self._value(value)) is not None:
                yield name, plain
        elif depth:
            for key, each in entries:
                yield from self._flat(each, f"{name}.{key}".lstrip("."), depth - 1)

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, self._framework.tensor):
            return self._framework.fingerprint(value)
        if issubclass(kind, getattr(sys.modules.get("numpy"), "number", ())):
            value = value.item()
        return value if type(value) in (bool, int, float) else "None" if value is None else None


def _public(value: Any) -> Values:
    return {name: each for name, each in search.attributes(value).items() if not name.startswith("_")}


def _is_constant(scheduler: Any) -> bool:
    """Whether its rate cannot depend on the step, so that it has nothing to lose."""
    fields = search.attributes(scheduler)
    if not (functions := fields.get("lr_lambdas")):
        return type(fields.get("gamma")) in (int, float) and fields["gamma"] == 1 and "max_lrs" not in fields
    return all(type(each) is FunctionType and search.ignores_arguments(each.__code__) for each in functions)


def _submodules(module: Any, kind: type) -> list[Any]:
    fields = search.attributes(module)
    return [each for each in fields.get("_modules", fields).values() if issubclass(type(each), kind)]
