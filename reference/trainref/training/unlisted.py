"""What a run changes that no `state_dict` lists, and that a resume would otherwise lose in silence."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from trainref.nn import Layer
from trainref.nn import state as layer_state
from trainref.optimizer import Optimizer
from trainref.tensor import Tensor
from trainref.tensor.core import tick
from trainref.training.batch_reader import has_state
from trainref.training.private_generators import PrivateGenerators
from trainref.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Unlisted:
    """Of flags and tensors, only what the run has changed is saved, so a script may still be edited."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._start = tick()
        self._first_flags: dict[str, bool] = {}
        self._generators: PrivateGenerators | None = None

    def note_flags(self) -> None:
        """Once the extensions have set the models up."""
        self._first_flags = {name: getattr(*place) for name, place in self._flags().items()}
        self._generators = PrivateGenerators(self._trainer)

    def state_dict(self) -> dict[str, Any]:
        flags = {name: getattr(*place) for name, place in self._flags().items()}
        tensors = self._tensors().items()
        parts: dict[str, Any] = {
            "flags": {
                name: flag for name, flag in flags.items() if flag != self._first_flags.get(name, flag)
            },
            "tensors": {name: tensor for name, tensor in tensors if tensor.last_write[0] > self._start},
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self._optimizers().items()},
            "generators": self._generators and self._generators.state_dict(),
        }
        return {kind: part for kind, part in parts.items() if part}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        flags, tensors, optimizers = self._flags(), self._tensors(), self._optimizers()
        generators = self._generators or PrivateGenerators(self._trainer)
        owners = {*flags, *tensors, *optimizers, *generators.at_start}
        if dropped := [name for part in state.values() for name in part if name not in owners]:
            logger.warning("The snapshot holds %s, which this run lacks or names otherwise", dropped)
        layer_state.check(tensors, state.get("tensors", {}), strict=False)
        layer_state.copy_in(tensors, state.get("tensors", {}))
        for name in optimizers.keys() & state.get("optimizers", {}):
            optimizers[name].set_state_dict(state["optimizers"][name])
        for name in flags.keys() & state.get("flags", {}):
            setattr(*flags[name], state["flags"][name])
        generators.set_state_dict(state.get("generators", {}))
        generators.set_from_first_rank(
            state.get("first_ranks_generators", {}), self._trainer.updater.state.iteration
        )

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        """Those of the updater and of the extensions with no state of their own, and what they list."""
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


def _with_items(name: str, value: object) -> Iterator[tuple[str, Any]]:
    yield name, value
    if isinstance(value, dict | list | tuple) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            if not isinstance(item, Layer | Optimizer):
                return  # a history, perhaps a long one
            yield f"{name}[{key!r}]", item
