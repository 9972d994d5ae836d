"""The clauses that grade a backend, one folder per area. No clause imports a framework."""

import importlib

from trainconform.clause import clauses_of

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
for _area, _names in _MODULES.items():
    for _name in _names:
        importlib.import_module(f"{__name__}.{_area}.{_name}")

AREAS = {area: importlib.import_module(f"{__name__}.{area}").__doc__ for area in _MODULES}
RUN_CLAUSES = clauses_of(__name__)
STORE_CLAUSES = {name: each for name, each in RUN_CLAUSES.items() if each.area == "store"}
CLAUSES = {name: each for name, each in RUN_CLAUSES.items() if name not in STORE_CLAUSES}
"""Those of a run without `--store`."""
