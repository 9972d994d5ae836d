"""Random generators that the updater, its models or the extensions hold, saved like the global ones."""

import zlib
from collections.abc import Mapping
from typing import Any

from trainref.io import DataLoader
from trainref.io.draws import derive_key
from trainref.io.generators import Generator
from trainref.io.search import HeldGenerators
from trainref.training.trainer import Trainer


class PrivateGenerators:
    """Made just before a resume restores. Each generator keeps the name that it has then."""

    def __init__(self, trainer: Trainer) -> None:
        updater, entries = trainer.updater, trainer.extensions.items()
        # A loader's generators are restored with its place, perhaps to the epoch's start.
        skipped = set(map(id, (trainer, trainer._snapshot, updater._reader, updater.dataloader)))
        roots = {
            **{f"models[{name!r}]": model for name, model in updater.models.items()},
            "updater": updater,
            **{f"extensions[{name!r}]": entry.extension for name, entry in entries},
            **{f"triggers[{name!r}]": entry.trigger for name, entry in entries},
            "stop_trigger": trainer.stop_trigger,
        }
        self._held = HeldGenerators(roots, lambda thing: id(thing) in skipped or type(thing) is DataLoader)
        self._held.update()
        self.at_start = self._held.found
        self._starts = {name: _checksum(each) for name, each in self.at_start.items()}

    def state_dict(self) -> dict[str, Any]:
        self._held.newly_made()
        found = self._held.found.items()
        return {name: {"state": each.dump(), "start": self._starts.get(name)} for name, each in found}

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in self.at_start.keys() & state:
            self.at_start[name].load(state[name]["state"])

    def set_from_first_rank(self, state: Mapping[str, Any], iteration: int) -> None:
        """On a new rank, one that the script seeds as on rank 0 stays in step with it. Others stay apart."""
        for name in self.at_start.keys() & state:
            generator = self.at_start[name]
            if state[name]["start"] == self._starts[name]:
                generator.load(state[name]["state"])
            else:
                generator.seed(derive_key(generator.dump(), iteration))


def _checksum(generator: Generator) -> int:
    return zlib.crc32(generator.dump().encode())
