"""Runs inside each Python process of the audited command, and sends events to the audit.

That may be any Python 3.9+, without trainconform or NumPy. So this package imports only the standard library
and its own modules (relatively), and it never imports a framework that the job has not.
"""

from __future__ import annotations

import os

CHANNEL = "TRAINCONFORM_CHANNEL"
"""The environment variable with the address of the audit's socket."""
FORK_SERVER = "TRAINCONFORM_FORK_SERVER"
"""The one with a file descriptor, if this process is to serve warm starts."""


def start() -> None:
    """Called before the script's first line."""
    if CHANNEL not in os.environ:
        return
    from . import imports, stacks, steps

    stacks.install()
    steps.start()
    imports.report_if_asked()
    # Last, since it imports the job's libraries, and returns only in its forks.
    if descriptor := os.environ.pop(FORK_SERVER, ""):
        from . import fork_server

        fork_server.serve(int(descriptor))
