"""Datasets, drivers and faults that the clauses of several areas share."""
