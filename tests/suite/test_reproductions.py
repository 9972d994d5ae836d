"""Known deviations show without the suite: BACKENDS have a script for each core one, and strict.py."""

import re
import subprocess
import sys

import pytest

from reproducing import REPRODUCTIONS, known_clauses
from trainconform.clauses import CLAUSES

BACKENDS = {name: getattr(pytest.mark, name) for name in ("accelerate", "ignite", "ppe")}


def known(backend, core):
    return [clause for clause in known_clauses(backend) if (CLAUSES[clause].level == "core") == core]


def lines_of(script, *arguments):
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_script_is_spare(backend):
    assert len(list((REPRODUCTIONS / backend).glob("*.py"))) == len(known(backend, core=True)) + 1


@pytest.mark.parametrize("backend", sorted(path.name for path in REPRODUCTIONS.iterdir() if path.is_dir()))
def test_the_scripts_import_nothing_of_ours(backend):
    sources = [path.read_text() for path in (REPRODUCTIONS / backend).glob("*.py")]
    assert sources
    assert not [source for source in sources if re.search(r"(import|from) train(conform|ref)", source)]


@pytest.mark.parametrize(
    ("backend", "clause"),
    [
        pytest.param(name, clause, marks=mark)
        for name, mark in BACKENDS.items()
        for clause in known(name, core=True)
    ],
)
def test_each_core_deviation_has_a_script_of_its_own(backend, clause):
    assert lines_of(REPRODUCTIONS / backend / f"{re.sub('[.-]', '_', clause)}.py")[-1] == "reproduced"


@pytest.mark.parametrize("backend", [pytest.param(name, marks=mark) for name, mark in BACKENDS.items()])
def test_each_strict_deviation_shows_without_the_suite(backend):
    strict = known(backend, core=False)
    assert {f"{clause}: reproduced" for clause in strict} <= set(
        lines_of(REPRODUCTIONS / backend / "strict.py", *strict)
    )
