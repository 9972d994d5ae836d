import re
import subprocess
import sys

import pytest

from reproducing import REPRODUCTIONS, known_clauses
from trainconform.clauses import CLAUSES
from verdicts import needs_strace

SCRIPTS = REPRODUCTIONS / "keras"
KNOWN = known_clauses("keras")
TRACED = ("crash.write-error-reported", "crash.synced-before-delete")
SHARED = {
    "crash.kill-during-save": ("crash_in_place.py", "kill"),
    "crash.never-zero-snapshots": ("crash_in_place.py", "kill"),
    "crash.write-error-keeps-previous": ("crash_in_place.py", "full-disk"),
}


def command_for(clause):
    if CLAUSES[clause].level != "core":
        return "strict.py", clause
    return SHARED.get(clause, [re.sub("[.-]", "_", clause) + ".py"])


@pytest.mark.keras
@pytest.mark.parametrize(
    "clause", [pytest.param(each, marks=[needs_strace] * (each in TRACED)) for each in KNOWN]
)
def test_each_known_deviation_shows_without_the_suite(clause):
    script, *arguments = command_for(clause)
    command = [sys.executable, SCRIPTS / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
