"""A model's state as the extensions manager takes it and puts it back, and ppe's own wrapper."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_pfn_extras.nn.parallel import DistributedDataParallel
from pytorch_pfn_extras.training import ExtensionsManager, extensions
from pytorch_pfn_extras.writing import SimpleWriter

from trainconform.adapters.torch.state import EagerState


def _manager(models: Any, optimizers: Any, folder: Path = Path(), *extras: Any) -> Any:
    return ExtensionsManager(models, optimizers, 1, iters_per_epoch=1, out_dir=str(folder), extensions=extras)


class State(EagerState):
    model_formats = ("a snapshot",)

    def get_state(self, model: Any) -> Any:
        return _manager(model, {}).state_dict()["models"]["main"]

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        manager = _manager(model, {})
        return manager.load_state_dict(manager.state_dict() | {"models": {"main": state}})

    def save(self, state: Any, path: str) -> None:
        SimpleWriter(out_dir=str(Path(path).parent))(Path(path).name, "", state)

    def save_model(self, model: Any, folder: Path, model_format: str) -> None:
        snapshot = extensions.snapshot()
        snapshot(_manager(model, {}, folder, snapshot))

    def load_model(self, model: Any, folder: Path, model_format: str) -> None:
        _manager(model, {}, folder, extensions.snapshot(autoload=True)).start_extensions()

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return _manager({}, optimizer).state_dict()["optimizers"]["main"]

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        manager = _manager({}, optimizer)
        return manager.load_state_dict(manager.state_dict() | {"optimizers": {"main": state}})

    def wrap(self, model: Any) -> Any:
        return DistributedDataParallel(model)
