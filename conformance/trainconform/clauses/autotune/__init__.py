"""Tuning of a loader's worker count."""
