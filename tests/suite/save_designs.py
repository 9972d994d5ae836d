"""Each trainer of `plain.savers`, as a backend of the same name."""

from other_designs import backend

from plain import savers


def __getattr__(name):
    return backend(getattr(savers, name))
