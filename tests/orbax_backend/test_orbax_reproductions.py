import re
import subprocess
import sys

import pytest

from reproducing import REPRODUCTIONS, known_clauses
from trainconform.clauses import CLAUSES
from verdicts import needs_strace

SCRIPTS = REPRODUCTIONS / "orbax"
KNOWN = known_clauses("orbax")
TRACED = ("crash.synced-before-delete",)


def command_for(clause):
    if CLAUSES[clause].level != "core":
        return "strict.py", clause
    return [re.sub("[.-]", "_", clause) + ".py"]


@pytest.mark.orbax
@pytest.mark.parametrize(
    "clause", [pytest.param(each, marks=[needs_strace] * (each in TRACED)) for each in KNOWN]
)
def test_each_known_deviation_shows_without_the_suite(clause):
    script, *arguments = command_for(clause)
    command = [sys.executable, SCRIPTS / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
