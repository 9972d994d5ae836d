"""Starts DeepSpeed's communication and its engine, with no compiled op and nothing beyond loopback."""

import os
from datetime import timedelta
from typing import Any

import deepspeed
from torch import distributed

from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.backend import World

ZERO_STAGE = 2

# Otherwise each rank runs the compiler for seconds to fill this table, and then builds deepspeed_shm_comm
# in the user's home. That op serves only inference, and leaves 69 MB in /dev/shm for each rank and run.
deepspeed.ops.__compatible_ops__ = {}


def join(world: World, rank: int, timeout: timedelta | None) -> None:
    """With a file store, since the default TCP store listens on every interface."""
    _describe_rank(rank, world.size)
    deepspeed.init_distributed(
        "gloo",
        auto_mpi_discovery=False,
        init_method=f"file://{world.folder / 'store'}",
        rank=rank,
        world_size=world.size,
        **{"timeout": timeout} if timeout else {},
    )


def join_alone() -> None:
    """The group lasts as long as the process, since DeepSpeed keeps references to it."""
    if not distributed.is_initialized():
        _describe_rank(0, 1)
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def _describe_rank(rank: int, size: int) -> None:
    """As DeepSpeed's launcher does."""
    stay_on_loopback()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))


def initialize(model: Any, optimizer: Any, scheduler: Any = None, **settings: Any) -> Any:
    """An engine with ZeRO. `settings` add or replace entries of its configuration."""
    config = {
        # DeepSpeed asks for this, but uses it only for its own loader and to count samples.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": ZERO_STAGE},
        **settings,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    return engine
