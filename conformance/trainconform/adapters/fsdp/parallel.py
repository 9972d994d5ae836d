"""FSDP2 with its default settings, on gloo."""

from trainconform.adapters.fsdp.checkpoints import Setup
from trainconform.adapters.fsdp.trainer import Trainer
from trainconform.adapters.torch.parallel import Sharded


class Parallel(Sharded):
    sharding = "stage 3, by FSDP's fully_shard"

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def trainer(self) -> Trainer:
        return Trainer(self._setup)
