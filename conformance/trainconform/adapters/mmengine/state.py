"""MMEngine's own functions for state dicts and checkpoint files, and its optimizer wrapper."""

from collections.abc import Mapping
from typing import Any

from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import CheckpointLoader, get_state_dict, load_state_dict, save_checkpoint

from trainconform.adapters.torch.state import EagerState


class State(EagerState):
    suffixes = (".pth",)

    def get_state(self, model: Any) -> Any:
        return get_state_dict(model)

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        return load_state_dict(model, state)

    def save(self, state: Any, path: str) -> None:
        save_checkpoint(state, path)

    def load(self, path: str) -> Any:
        return CheckpointLoader.load_checkpoint(path)

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        return OptimWrapper(super().optimizer(model, learning_rate))

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        return OptimWrapper(super().joint_optimizer(models, learning_rate))

    def wrap(self, model: Any) -> Any:
        super().wrap(model)  # makes a process group of one
        return MMDistributedDataParallel(model)
