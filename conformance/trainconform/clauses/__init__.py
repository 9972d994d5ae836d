"""The clauses that grade a backend, by area: scenario in, verdict out. No clause imports a framework."""

import importlib

from trainconform.clause import clauses_of

# In the order of the spec and the report.
for _module in (
    *("snapshot", "snapshot_restart", "snapshot_ending", "trainer"),
    *("state", "state_wrappers", "state_lists", "state_mismatch", "state_optimizer", "precision"),
    *("loader", "loader_faults", "autotune", "autotune_config", "monitor", "monitor_stopping"),
    *("resume", "resume_signals", "resume_loader", "resume_log"),
    *("crash_kills", "crash_write_errors", "crash_damage"),
    *("parallel", "parallel_jobs", "parallel_failures"),
    *("modes", "modes_operators", "modes_state", "modes_python", "graph", "tensor", "text"),
):
    importlib.import_module(f"{__name__}.{_module}")

CLAUSES = clauses_of(__name__)
