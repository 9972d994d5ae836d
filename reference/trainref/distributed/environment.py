"""This process's place in the job. A job of several ranks is refused, not run as unconnected copies."""

import os

# Where MPICH, Open MPI, Paddle's launcher and torchrun put the number of ranks.
_WORLD_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "PADDLE_TRAINERS_NUM", "WORLD_SIZE")


def init_parallel_env() -> None:
    """Join the job. With no launcher it is this process alone."""
    for variable in _WORLD_SIZE_VARIABLES:
        size = os.environ.get(variable, "")
        if size.isdecimal() and int(size) > 1:
            raise RuntimeError(
                f"a launcher started {size} ranks ({variable}={size}), but this version of trainref "
                "trains in one process; run the script without the launcher"
            )


def get_rank() -> int:
    """Return this process's number in the job."""
    return 0


def get_world_size() -> int:
    """Return the number of processes in the job."""
    return 1
