"""Resuming a job that was stopped between two steps."""
