"""Reads a process's rank from the variables that its launcher set."""

from __future__ import annotations

import os
from collections.abc import Mapping

INHERITED = "TRAINCONFORM_INHERITED_RANKS"
"""The variable with what `settings` gives for the audit itself, which may run in a Slurm job or a pod."""

# Innermost launcher first: mpiexec may start a torchrun, and srun either.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("LOCAL_RANK", "WORLD_SIZE"),
)


def settings(environment: Mapping[str, str]) -> list[str]:
    """Each rank variable that is set, as in "RANK=1/2". A job of one process has no ranks."""
    values = [(name, environment.get(name, ""), environment.get(size, "")) for name, size in _VARIABLES]
    return [
        f"{name}={rank}/{size}"
        for name, rank, size in values
        if rank.isdecimal() and size.isdecimal() and int(size) > 1
    ]


def rank_in(environment: Mapping[str, str] = os.environ) -> int | None:
    inherited = environment.get(INHERITED, "").split()
    own = [each for each in settings(environment) if each not in inherited]
    return int(own[0].partition("=")[2].partition("/")[0]) if own else None
