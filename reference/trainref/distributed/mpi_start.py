"""Starting MPI as `from mpi4py import MPI` does, but with other threads free to run.

The start waits for all ranks. mpi4py holds the GIL through it, which would silence the watchdog.
"""

import ctypes
import importlib
import sys
from typing import Any


def start_mpi() -> Any:
    """Return mpi4py's MPI module. If the script has imported it already, starting MPI is left to it."""
    if "mpi4py.MPI" in sys.modules:
        return importlib.import_module("mpi4py.MPI")
    options = importlib.import_module("mpi4py").rc
    options.initialize, options.finalize = False, options.finalize is not False
    mpi: Any = importlib.import_module("mpi4py.MPI")
    if mpi.Is_initialized():
        return mpi
    level = getattr(mpi, f"THREAD_{options.thread_level.upper()}") if options.threads else mpi.THREAD_SINGLE
    start = getattr(ctypes.CDLL(mpi.__file__), "MPI_Init_thread", None)
    if start is None:
        mpi.Init_thread(level)
    elif code := start(None, None, level, ctypes.byref(ctypes.c_int())):
        raise RuntimeError(f"MPI_Init_thread failed with code {code}")
    if options.errors == "exception":
        for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
            comm.Set_errhandler(mpi.ERRORS_RETURN)
    return mpi
