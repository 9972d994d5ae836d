"""State that a run changes but no `state_dict` includes, which a resume would otherwise silently lose.

That is train/eval modes, frozen parameters, and the layers, optimizers, loss scalers and random generators
that the updater or an extension holds. A snapshot has it under the key "unlisted".
"""

import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainref.generators.search import GeneratorFinder
from trainref.generators.seeding import derive_key
from trainref.generators.wrappers import GeneratorWrapper
from trainref.io import DataLoader
from trainref.nn import Layer
from trainref.nn import state as layer_state
from trainref.optimizer import Optimizer
from trainref.tensor import Tensor
from trainref.tensor.core import tick
from trainref.training.batch_reader import has_state
from trainref.training.held_scalers import HeldScalers
from trainref.training.trainer import Trainer

logger = logging.getLogger(__name__)


class ImplicitState:
    """Saves only the flags and tensors that the run has changed, so the script may edit the rest."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._start = tick()
        self._first_flags: dict[str, bool] = {}
        self._generators: _OwnGenerators | None = None
        self._scalers: HeldScalers | None = None

    def record_start(self) -> None:
        """Call this once the extensions have set the models up."""
        self._first_flags = {name: getattr(*flag) for name, flag in self._flags().items()}
        self._generators = _OwnGenerators(self._trainer)
        self._scalers = HeldScalers(*_search_space(self._trainer))

    def state_dict(self) -> dict[str, Any]:
        flags = {name: getattr(*flag) for name, flag in self._flags().items()}
        tensors = self._tensors().items()
        parts: dict[str, Any] = {
            "flags": {key: flag for key, flag in flags.items() if flag != self._first_flags.get(key, flag)},
            "tensors": {name: tensor for name, tensor in tensors if tensor.last_write[0] > self._start},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self._optimizers().items()},
            "generators": self._generators and self._generators.state_dict(),
            "scalers": self._scalers and self._scalers.state_dict(),
        }
        return {kind: part for kind, part in parts.items() if part}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        flags, tensors, optimizers = self._flags(), self._tensors(), self._optimizers()
        generators = self._generators or _OwnGenerators(self._trainer)
        scalers = self._scalers or HeldScalers(*_search_space(self._trainer))
        owners = {*flags, *tensors, *optimizers, *generators.at_start, *scalers.at_start}
        if dropped := [name for part in state.values() for name in part if name not in owners]:
            logger.warning("The snapshot holds %s, which this run lacks or names otherwise", dropped)
        layer_state.check(tensors, state.get("tensors", {}), strict=False)
        layer_state.copy_in(tensors, state.get("tensors", {}))
        for name in optimizers.keys() & state.get("optimizers", {}):
            optimizers[name].set_state_dict(state["optimizers"][name])
        for name in flags.keys() & state.get("flags", {}):
            setattr(*flags[name], state["flags"][name])
        scalers.set_state_dict(state.get("scalers", {}))
        generators.set_state_dict(state.get("generators", {}))
        generators.set_from_first_rank(
            state.get("first_ranks_generators", {}), self._trainer.updater.state.iteration
        )

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        """Yield the attributes of the updater and of the extensions that have no `state_dict`."""
        extensions = self._trainer.extensions.items()
        owners = {name: entry.extension for name, entry in extensions if not has_state(entry.extension)}
        for owner_name, owner in [("updater", self._trainer.updater), *owners.items()]:
            for name, value in getattr(owner, "__dict__", {}).items():
                yield from _with_items(f"{owner_name}.{name}", value)

    def _optimizers(self) -> dict[str, Optimizer]:
        listed = self._trainer.updater.optimizers.values()
        found = {each: name for name, each in self._attributes() if isinstance(each, Optimizer)}
        return {name: each for each, name in found.items() if each not in listed}

    def _tensors(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {}
        listed = self._trainer.updater.models.values()
        for name, value in self._attributes():
            if isinstance(value, Layer) and value not in listed:
                names |= {tensor: f"{name}.{key}" for key, tensor in value.state_dict().items()}
            elif isinstance(value, Optimizer):
                names = {tensor: f"{name}[{index}]" for index, tensor in enumerate(value._slots)} | names
        for model in listed:
            for tensor in model.state_dict().values():
                names.pop(tensor, None)
        return {name: tensor for tensor, name in names.items()}

    def _flags(self) -> dict[str, tuple[object, str]]:
        """Which parameters are frozen and which layers are in evaluation mode, as (owner, attribute)."""
        flags: dict[str, tuple[object, str]] = {}
        for name, model in self._trainer.updater.models.items():
            flags |= {
                f"{key}.stop_gradient": (each, "stop_gradient") for key, each in model.named_parameters(name)
            }
            layers = model.named_sublayers(name, include_self=True)
            flags |= {f"{key}.training": (each, "training") for key, each in layers}
        return flags


class _OwnGenerators:
    """The generators of the updater, models and extensions, named by their paths at the start of the run."""

    def __init__(self, trainer: Trainer) -> None:
        self._finder = GeneratorFinder(*_search_space(trainer))
        self._finder.update()
        self.at_start = self._finder.found
        self._starts = {name: _checksum(each) for name, each in self.at_start.items()}

    def state_dict(self) -> dict[str, Any]:
        self._finder.poll_new()
        found = self._finder.found.items()
        return {name: {"state": each.dump(), "start": self._starts.get(name)} for name, each in found}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.at_start.keys() & state:
            self.at_start[name].load(state[name]["state"])

    def set_from_first_rank(self, state: Mapping[str, Any], iteration: int) -> None:
        """On a new rank, a generator seeded like rank 0's follows it. The others stay distinct."""
        for name in self.at_start.keys() & state:
            generator = self.at_start[name]
            if state[name]["start"] == self._starts[name]:
                generator.load(state[name]["state"])
            else:
                generator.seed(derive_key(generator.dump(), iteration))


def _search_space(trainer: Trainer) -> tuple[dict[str, object], Callable[[object], bool]]:
    """Return the objects to start from, by name, and the test for those to skip."""
    updater, entries = trainer.updater, trainer.extensions.items()
    # A loader's generators are restored with its position, perhaps to the start of the epoch.
    skipped = set(map(id, (trainer, trainer._snapshot, updater._reader, updater.dataloader)))
    skipped.add(id(updater._precision.scaler))  # the updater saves it
    roots = {
        **{f"models[{name!r}]": model for name, model in updater.models.items()},
        "updater": updater,
        **{f"extensions[{name!r}]": entry.extension for name, entry in entries},
        **{f"triggers[{name!r}]": entry.trigger for name, entry in entries},
        "stop_trigger": trainer.stop_trigger,
    }
    return roots, lambda obj: id(obj) in skipped or type(obj) is DataLoader


def _checksum(generator: GeneratorWrapper) -> int:
    return zlib.crc32(generator.dump().encode())


def _with_items(name: str, value: object) -> Iterator[tuple[str, Any]]:
    yield name, value
    if isinstance(value, dict | list | tuple) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            if not isinstance(item, Layer | Optimizer):
                return  # a history, perhaps a long one
            yield f"{name}[{key!r}]", item
