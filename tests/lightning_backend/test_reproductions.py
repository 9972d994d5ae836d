import subprocess
import sys

import pytest

from reproducing import REPRODUCTIONS, known_clauses
from trainconform.clauses import CLAUSES

SCRIPTS = REPRODUCTIONS / "lightning"
KNOWN = known_clauses("lightning")
CORE = {
    "crash.write-error-reported": "refused_write.py",
    "crash.kill-during-save": "torn_checkpoint.py",
    "resume.step-count": "lost_epoch.py",
}


def reproduce(script, *clauses):
    command = [sys.executable, SCRIPTS / script, *clauses]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_each_core_deviation_has_a_script_of_its_own():
    assert {clause for clause in KNOWN if CLAUSES[clause].level == "core"} == set(CORE)


@pytest.mark.lightning
@pytest.mark.parametrize("script", CORE.values())
def test_each_core_deviation_shows_without_the_suite(script):
    assert reproduce(script)


@pytest.mark.lightning
def test_each_strict_deviation_shows_without_the_suite():
    strict = [clause for clause in KNOWN if clause not in CORE]
    assert reproduce("strict.py", *strict).count(": reproduced") == len(strict)
