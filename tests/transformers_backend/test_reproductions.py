import os
import subprocess
import sys

import pytest

from reproducing import REPRODUCTIONS, known_clauses
from trainconform.clauses import CLAUSES

SCRIPTS = REPRODUCTIONS / "transformers"
KNOWN = known_clauses("transformers")
CORE = [clause for clause in KNOWN if CLAUSES[clause].level == "core"]
STRICT = [clause for clause in KNOWN if clause not in CORE]


def output_of(script, *arguments):
    command = [sys.executable, SCRIPTS / script, *arguments]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.transformers
@pytest.mark.parametrize("clause", CORE)
def test_each_core_deviation_has_a_script_of_its_own(clause):
    assert output_of(f"{clause.partition('.')[2].replace('-', '_')}.py")[-1] == "reproduced"


@pytest.mark.transformers
def test_each_strict_deviation_shows_without_the_suite():
    assert output_of("strict.py", *STRICT) == [f"{clause}: reproduced" for clause in STRICT]
