"""Runs inside each Python process of the audited command, and sends events to the audit.

That may be any Python 3.9+, without trainconform or NumPy. So this package imports only the standard library
and its own modules (relatively), and it never imports a framework that the job has not.
"""

from __future__ import annotations

import os
import sys

CHANNEL = "TRAINCONFORM_CHANNEL"
"""The environment variable with the address of the audit's socket."""
FORK_SERVER = "TRAINCONFORM_FORK_SERVER"
"""The one with a file descriptor, if this process is to serve warm starts."""
RANK_SERVER = "TRAINCONFORM_RANK_SERVER"
"""Set if those are the warm starts of a rank."""
WARM_RANKS = "TRAINCONFORM_WARM_RANKS"
"""The one with the address of each rank's warm fork, without the rank."""
GATES = "TRAINCONFORM_GATES"
"""Set in a run in which the audit holds a rank back."""


def start() -> None:
    """Called before the script's first line."""
    if CHANNEL not in os.environ:
        return
    rank_server = None
    if WARM_RANKS in os.environ or RANK_SERVER in os.environ:
        from . import warm_rank

        if os.environ.pop(RANK_SERVER, ""):
            rank_server = warm_rank.RankServer()
        else:
            warm_rank.hand_over()
    from . import imports, stacks, steps

    stacks.install()
    steps.start()
    imports.report_if_asked()
    # Late, since it imports the job's libraries, and returns only in its forks.
    if descriptor := os.environ.pop(FORK_SERVER, ""):
        from . import fork_server

        fork_server.serve(int(descriptor), rank_server)
    if gates := os.environ.get(GATES):
        from . import gate

        sys.addaudithook(gate.hook_for(gates))
