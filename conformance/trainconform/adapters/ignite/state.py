"""A model's state, as `Checkpoint` takes it and `Checkpoint.load_objects` puts it back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, DiskSaver

from trainconform.adapters.torch.state import EagerState


def _save(objects: Mapping[str, Any], destination: Any) -> None:
    Checkpoint(objects, destination)(Engine(lambda *_: None))


def _state_of(anything: Any) -> Any:
    states = []
    _save({"object": anything}, lambda state, *_: states.append(state))
    return states[0]


class State(EagerState):
    model_formats = ("a Checkpoint file",)

    def get_state(self, model: Any) -> Any:
        return _state_of(model)

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        return Checkpoint.load_objects({"model": model}, state)

    def save(self, state: Any, path: str) -> None:
        DiskSaver(Path(path).parent, require_empty=False)(state, Path(path).name)

    def save_model(self, model: Any, folder: Path, model_format: str) -> None:
        _save({"model": model}, folder)

    def load_model(self, model: Any, folder: Path, model_format: str) -> None:
        (path,) = folder.iterdir()
        Checkpoint.load_objects({"model": model}, path)

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return _state_of(optimizer)

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        return Checkpoint.load_objects({"optimizer": optimizer}, state)
