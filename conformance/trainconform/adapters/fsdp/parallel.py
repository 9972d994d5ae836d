"""FSDP2 with its default settings, on gloo."""

from trainconform.adapters.fsdp.trainer import Trainer
from trainconform.adapters.torch.parallel import Sharded


class Parallel(Sharded):
    sharding = "stage 3, by FSDP's fully_shard"

    def __init__(self, folder_per_step: bool) -> None:
        super().__init__()
        self._folder_per_step = folder_per_step

    def trainer(self) -> Trainer:
        return Trainer(self._folder_per_step)
