"""Joining the job. Ranks that cannot reach each other are refused, not run as unconnected copies."""

import atexit
import contextlib
import importlib
import os
import sys
from typing import Any

from trainref.distributed.group import Group
from trainref.launcher import Launch, read_launch

_group = Group()


def init_parallel_env() -> None:
    """Join the ranks that mpiexec or srun has started. With no launcher the job is this process alone."""
    global _group
    if _group.size > 1:
        return
    launch = read_launch()
    # A program that has started MPI itself may have a launcher that we do not know.
    mpi = _import_mpi(launch) if launch.size > 1 else sys.modules.get("mpi4py.MPI")
    size = 1 if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized() else mpi.COMM_WORLD.Get_size()
    if launch.size > 1 and size != launch.size:
        raise RuntimeError(
            f"a launcher started {launch.size} ranks ({launch.evidence}), but MPI connects {size}. Use the "
            "mpiexec of the MPI library that mpi4py loads; for srun, add --mpi=pmi2 or --mpi=pmix."
        )
    if size > 1:
        from trainref.distributed.mpi import MpiGroup

        _group = MpiGroup(mpi)


def _import_mpi(launch: Launch) -> Any:
    started = f"a launcher started {launch.size} ranks ({launch.evidence})"
    if not launch.is_mpi:
        raise RuntimeError(
            f"{started}, but not MPI's; start the script with: mpiexec -n {launch.size} python"
        )
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            f"{started}, but MPI is missing ({cause}); run: pip install mpi4py mpich"
        ) from None


def current_group() -> Group:
    """Return the ranks that have joined: this process alone, until `init_parallel_env`."""
    return _group


def get_rank() -> int:
    """Return this process's number in the job, also before it has joined."""
    return _group.rank if _group.size > 1 else read_launch().rank


def get_world_size() -> int:
    """Return the number of processes in the job, also before this one has joined."""
    return _group.size if _group.size > 1 else read_launch().size


def _join_before_ending() -> None:
    """Make a rank that ends before it has joined join then, or the others would wait for it for ever."""
    launch, pid = read_launch(), str(os.getpid())
    # A program that a rank starts inherits the launcher's variables, and this one.
    if launch.size == 1 or not launch.is_mpi or os.environ.setdefault("TRAINREF_RANK_PID", pid) != pid:
        return
    earlier_hook, has_raised = sys.excepthook, False

    def note_error(*error: Any) -> None:
        nonlocal has_raised
        has_raised = True
        earlier_hook(*error)

    def join() -> None:
        # A program that has started MPI itself answers for it.
        if str(os.getpid()) != pid or "mpi4py.MPI" in sys.modules:
            return
        with contextlib.suppress(RuntimeError):
            init_parallel_env()
            joined: Any = _group
            joined.abort() if has_raised else joined.leave()

    sys.excepthook = note_error
    atexit.register(join)


_join_before_ending()
