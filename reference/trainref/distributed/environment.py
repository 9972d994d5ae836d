"""Joins the job. Ranks that cannot reach each other raise, instead of running as unconnected copies."""

import atexit
import contextlib
import math
import os
import sys
from typing import Any

from trainref.distributed.group import ProcessGroup
from trainref.distributed.mpi import MpiGroup, end_process_after
from trainref.distributed.mpi_start import start_mpi
from trainref.distributed.signals import fail_when_gforker_quits
from trainref.distributed.timeouts import Duration, Timeouts, given_timeouts
from trainref.distributed.watchdog import PendingWait, Watchdog
from trainref.launcher import Launch, read_launch

_group = ProcessGroup()
_watchdog: Watchdog | None = None


def init_parallel_env(*, timeout: Duration | None = None, grace: Duration | None = None) -> None:
    """Join the ranks that mpiexec or srun has started. With no launcher the job is this process alone.

    The job fails when this rank has waited `timeout` for another: 30 minutes, or TRAINREF_TIMEOUT. After
    SIGTERM or Ctrl-C it waits only `grace` for one that makes no progress: 20 s, or TRAINREF_GRACE. Each is
    seconds or a timedelta, and a later call changes it.
    """
    given = given_timeouts(timeout=timeout, grace=grace)
    if _watchdog is None:
        _join(given, is_watched=True)
    elif given:
        _watchdog.timeouts = _watchdog.timeouts._replace(**given)


def _join(given: dict[str, float], is_watched: bool) -> None:
    global _group, _watchdog
    launch = read_launch()
    # A program that has started MPI itself may have a launcher that we do not know.
    mpi = sys.modules.get("mpi4py.MPI")
    if launch.size == 1 and _size_of(mpi) > 1:
        launch = Launch(sys.modules["mpi4py.MPI"].COMM_WORLD.Get_rank(), _size_of(mpi))
    if launch.size == 1:
        return
    watchdog = Watchdog(launch.rank, launch.size, Timeouts().with_environment()._replace(**given))
    watchdog.wait = PendingWait("the start of the job")
    fail_when_gforker_quits()
    if is_watched:
        watchdog.start()
    try:
        mpi = _import_mpi(launch)
        if _size_of(mpi) != launch.size:
            raise RuntimeError(
                f"a launcher started {launch.size} ranks ({launch.evidence}), but MPI connects "
                f"{_size_of(mpi)}. Use the mpiexec of the MPI library that mpi4py loads; for srun, add "
                "--mpi=pmi2 or --mpi=pmix."
            )
        _group, _watchdog = MpiGroup(mpi, watchdog), watchdog
    except BaseException:
        watchdog.stop()
        raise
    finally:
        watchdog.wait = None


def _size_of(mpi: Any) -> int:
    is_running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return int(mpi.COMM_WORLD.Get_size()) if is_running else 1


def _import_mpi(launch: Launch) -> Any:
    started = f"a launcher started {launch.size} ranks ({launch.evidence})"
    if not launch.is_mpi:
        raise RuntimeError(
            f"{started}, but not MPI's; start the script with: mpiexec -n {launch.size} python"
        )
    try:
        return start_mpi()
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise RuntimeError(
            f"{started}, but MPI is missing ({cause}); run: pip install mpi4py mpich"
        ) from None


def current_group() -> ProcessGroup:
    """Return the process group. Until `init_parallel_env`, it is this process alone."""
    return _group


def get_rank() -> int:
    """Return this process's number in the job, also before it has joined."""
    return _group.rank if _group.size > 1 else read_launch().rank


def get_world_size() -> int:
    """Return the number of processes in the job, also before this one has joined."""
    return _group.size if _group.size > 1 else read_launch().size


def _join_before_ending() -> None:
    """Make a rank that exits before it has joined join at its exit, or the others would wait forever."""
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
        # A program that has started MPI itself is responsible for it.
        if str(os.getpid()) != pid or "mpi4py.MPI" in sys.modules:
            return
        with contextlib.suppress(RuntimeError, ValueError):
            if has_raised:
                end_process_after(Timeouts().with_environment().timeout)
            # Ranks that never join have no work in common, and may end hours apart.
            _join({"timeout": math.inf}, is_watched=False)
            joined: Any = _group
            joined.abort() if has_raised else joined.leave()

    sys.excepthook = note_error
    atexit.register(join)


_join_before_ending()
