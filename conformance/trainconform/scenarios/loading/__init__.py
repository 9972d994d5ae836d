"""Datasets and drivers of a loader part, for the loader, autotune and resume clauses."""
