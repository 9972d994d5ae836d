"""Checkpoints on an object store. These clauses run only with `--store`."""
