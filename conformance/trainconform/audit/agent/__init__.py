"""Runs inside each Python process of the audited command, and sends events to the audit.

That may be any Python 3.9+, without trainconform or NumPy. So this package imports only the standard library
and its own modules (relatively), and it never imports a framework that the job has not.
"""

from __future__ import annotations

import os

CHANNEL = "TRAINCONFORM_CHANNEL"
"""The environment variable with the address of the audit's socket."""


def start() -> None:
    """Called before the script's first line."""
    if CHANNEL not in os.environ:
        return
    from . import stacks

    stacks.install()
