"""The audit's clauses, in the order of the spec and the report."""

import importlib

from trainconform.clause import clauses_of

for _module in (
    "resume",
    "kills",
    "write_errors",
    "corruption",
    "durability",
    "power_cuts",
    "sync_errors",
    "kept_checkpoints",
    "history",
    "sigterm",
):
    importlib.import_module(f"{__name__}.{_module}")

AUDIT_CLAUSES = clauses_of(__name__)
