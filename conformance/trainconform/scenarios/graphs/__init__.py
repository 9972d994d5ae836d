"""Drivers of a graph part, for the modes and graph clauses."""
