"""The clauses that grade a backend, one folder per area. No clause imports a framework."""

import functools
import importlib
from typing import TYPE_CHECKING

from trainconform.clause import Clause, Level, clauses_of

# The modules that define clauses, in the order of the spec and the report. The rest are their helpers.
_MODULES = {
    "snapshot": ("rotation", "async_saves", "paddle_layout", "restart", "ending"),
    "trainer": ("loop",),
    "state": ("round_trip", "wrappers", "lists", "mismatch", "optimizer"),
    "precision": ("mixed", "updates"),
    "loader": ("samples", "failures"),
    "autotune": ("workers", "config"),
    "monitor": ("fetching", "stopping"),
    "resume": ("exactness", "trainer_state", "snapshots", "signals", "loader", "streams", "log"),
    "crash": ("kills", "background", "power_cuts", "second_writer", "write_errors", "sync_errors", "damage"),
    "parallel": ("steps", "jobs", "saves", "mixtures", "background", "damage", "overflow", "failures"),
    "modes": ("results", "operators", "state", "python_state"),
    "graph": ("export",),
    "tensor": ("writes",),
    "text": ("tokenizer",),
    "store": ("resuming", "errors", "uploads"),
}

AREAS = {area: importlib.import_module(f"{__name__}.{area}").__doc__ for area in _MODULES}
RUN_CLAUSES: dict[str, Clause]
STORE_CLAUSES: dict[str, Clause]
CLAUSES: dict[str, Clause]
"""Those of a run without `--store`."""


@functools.cache
def _tables() -> dict[str, dict[str, Clause]]:
    modules = [f"{__name__}.{area}.{name}" for area, names in _MODULES.items() for name in names]
    for module in modules:
        importlib.import_module(module)

    def place(each: Clause) -> tuple[int, int, int]:
        module = each.check.__module__
        return list(_MODULES).index(each.area), list(Level).index(each.level), modules.index(module)

    found = sorted(clauses_of(__name__).values(), key=place)
    return {
        "RUN_CLAUSES": {each.id: each for each in found},
        "STORE_CLAUSES": {each.id: each for each in found if each.area == "store"},
        "CLAUSES": {each.id: each for each in found if each.area != "store"},
    }


if not TYPE_CHECKING:

    def __getattr__(name):
        # On first use, since a rank's script or a loader's spawned worker needs only one of the modules.
        if name not in ("RUN_CLAUSES", "STORE_CLAUSES", "CLAUSES"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _tables()[name]


def prepare_for_forks() -> None:
    """The fork server calls this, so that its children need not do the same one by one."""
    from trainconform.faults import strace

    _tables()
    strace.why_unavailable()
