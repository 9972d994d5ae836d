"""Checks that the tests of the shipped adapters share."""

import subprocess
import sys

from verdicts import TESTS

ON_THE_LOOP = [
    *("trainer.stops-at-limit", "trainer.trigger-interval", "trainer.cleans-up-on-error"),
    *("resume.step-count", "resume.triggers-once", "resume.sigterm", "resume.interrupt"),
    "snapshot.saves-at-end",
]


def assert_declared(results, passes_with, left_to_user=()):
    """The options that make a clause pass, and the clauses whose job is the adapter's glue or loop."""
    assert {clause: each["passes_with"] for clause, each in results.items() if each["passes_with"]} == {
        clause: [option] for option, clauses in passes_with.items() for clause in clauses
    }
    assert {clause for clause, each in results.items() if "to its user" in each["message"]} == set(
        left_to_user
    )


def assert_reproduced(backend, script):
    """What an option costs also shows without the suite."""
    path = TESTS.parent / "reproductions" / backend / "options" / script
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
