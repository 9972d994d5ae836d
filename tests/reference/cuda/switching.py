"""Giving trainref another CuPy for the length of one test."""

import sys

import trainref
from trainref.device import cuda, current


def pretend_cupy_is(module, monkeypatch):
    """trainref is on the CPU, has started no GPU, and will import `module` as CuPy."""
    monkeypatch.setattr(current, "_default_is_gpu", False)
    monkeypatch.setattr(cuda, "_gpu", None)
    monkeypatch.setitem(sys.modules, "cupy", module)


def use_as_gpu(module, monkeypatch):
    pretend_cupy_is(module, monkeypatch)
    trainref.set_device("gpu")
