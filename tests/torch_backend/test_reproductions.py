import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainconform.adapters
from trainconform.known import read_deviations
from verdicts import TESTS

SCRIPTS = TESTS.parent / "reproductions" / "torch"
KNOWN = read_deviations(Path(trainconform.adapters.__file__).parent / "torch" / "known.toml")


def test_the_scripts_import_nothing_of_ours():
    sources = [path.read_text() for path in SCRIPTS.glob("*.py")]
    assert sources
    assert not [source for source in sources if re.search(r"(import|from) train(conform|ref)", source)]


@pytest.mark.torch
@pytest.mark.parametrize("clause", [deviation.clause for deviation in KNOWN])
def test_each_known_deviation_shows_without_the_suite(clause):
    script = SCRIPTS / f"{clause.partition('.')[0]}.py"
    done = subprocess.run([sys.executable, script, clause], capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
