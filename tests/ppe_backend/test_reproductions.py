import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainconform.adapters
from trainconform.clauses import CLAUSES
from trainconform.known import read_deviations
from verdicts import TESTS

SCRIPTS = TESTS.parent / "reproductions" / "ppe"
KNOWN = read_deviations(Path(trainconform.adapters.__file__).parent / "ppe" / "known.toml")
CORE = [deviation.clause for deviation in KNOWN if CLAUSES[deviation.clause].level == "core"]
STRICT = [deviation.clause for deviation in KNOWN if deviation.clause not in CORE]


def lines_of(script, *arguments):
    command = [sys.executable, SCRIPTS / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def test_the_scripts_import_nothing_of_ours():
    sources = [path.read_text() for path in SCRIPTS.glob("*.py")]
    assert len(sources) == len(CORE) + 1
    assert not [source for source in sources if re.search(r"(import|from) train(conform|ref)", source)]


@pytest.mark.ppe
@pytest.mark.parametrize("clause", CORE)
def test_each_core_deviation_has_a_script_of_its_own(clause):
    assert lines_of(f"{re.sub('[.-]', '_', clause)}.py")[-1] == "reproduced"


@pytest.mark.ppe
def test_each_strict_deviation_shows_without_the_suite():
    assert {f"{clause}: reproduced" for clause in STRICT} <= set(lines_of("strict.py", *STRICT))
