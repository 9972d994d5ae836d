"""Runs of a trainer part, for the snapshot, trainer, resume, crash and parallel clauses."""
