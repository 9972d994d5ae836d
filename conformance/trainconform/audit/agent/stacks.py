"""Lets the audit ask a thread for its Python stack, with a signal."""

from __future__ import annotations

import faulthandler
import os

SIGNAL = 61
"""A real-time signal, which no training library uses."""
FILE = "trainconform-stacks"
"""The name of the memory file that takes the stacks. The audit finds it in /proc."""


def install() -> None:
    """faulthandler answers at once and without the GIL, so also in a thread or inside native code."""
    # Some builds of Python lack memfd_create, and some sandboxes refuse it.
    try:
        faulthandler.register(SIGNAL, os.memfd_create(FILE), all_threads=False)
    except (AttributeError, OSError):
        return
