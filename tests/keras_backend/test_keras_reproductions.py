import re
import subprocess
import sys
from pathlib import Path

import pytest

import trainconform.adapters
from trainconform.clauses import CLAUSES
from trainconform.known import read_deviations
from verdicts import TESTS, needs_strace

SCRIPTS = TESTS.parent / "reproductions" / "keras"
KNOWN = read_deviations(Path(trainconform.adapters.__file__).parent / "keras" / "known.toml")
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


def test_the_scripts_import_nothing_of_ours():
    sources = [path.read_text() for path in SCRIPTS.glob("*.py")]
    assert sources
    assert not [source for source in sources if re.search(r"(import|from) train(conform|ref)", source)]


@pytest.mark.keras
@pytest.mark.parametrize(
    "clause", [pytest.param(each.clause, marks=[needs_strace] * (each.clause in TRACED)) for each in KNOWN]
)
def test_each_known_deviation_shows_without_the_suite(clause):
    script, *arguments = command_for(clause)
    command = [sys.executable, SCRIPTS / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.stdout.splitlines()[-1:] == ["reproduced"], done.stdout + done.stderr
