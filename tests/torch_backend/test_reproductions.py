import subprocess
import sys

import pytest

from reproducing import REPRODUCTIONS, known_clauses

SCRIPTS = REPRODUCTIONS / "torch"
KNOWN = known_clauses("torch")


@pytest.mark.torch
@pytest.mark.parametrize("clause", KNOWN)
def test_each_known_deviation_shows_without_the_suite(clause):
    script = SCRIPTS / f"{clause.partition('.')[0]}.py"
    done = subprocess.run([sys.executable, script, clause], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
