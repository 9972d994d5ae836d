"""Finds the checkpoints in a run's file operations, and the one that a restart resumed from."""
