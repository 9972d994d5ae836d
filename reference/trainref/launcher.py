"""What a launcher has told this process through its environment. Reading it starts nothing."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks of this machine
    evidence: str = ""  # the variable that gave the size, for messages
    is_mpi: bool = True


# The variables for the size, the rank and the local rank, and whether the launcher is MPI's.
_LAUNCHERS = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", True),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID", True),  # MPICH, Intel MPI, srun --mpi=pmi2
    ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK", False),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", True),
    ("WORLD_SIZE", "RANK", "LOCAL_RANK", False),  # torchrun
]


def read_launch() -> Launch:
    """Return this process's place in a job of several ranks, or else that of a lone process."""
    for size_name, rank_name, local_name, is_mpi in _LAUNCHERS:
        if (size := _number(size_name)) > 1:
            local_rank = _number(local_name if local_name in os.environ else "SLURM_LOCALID")
            return Launch(_number(rank_name), size, local_rank, f"{size_name}={size}", is_mpi)
    return Launch()


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0
