"""The order in which `run -n` hands out the clauses, and the imports that a rank's script is spared."""

import subprocess
import sys

import pytest

from trainconform.clauses import CLAUSES
from trainconform.runner import _in_shares


@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize("stride", [1, 2, 7, 40])
def test_every_selected_clause_is_handed_out_once(workers, stride):
    selected = list(CLAUSES)[::stride]
    assert sorted(_in_shares(selected, workers)) == sorted(selected)


def test_each_of_two_workers_starts_on_a_slow_area():
    ordered = _in_shares(list(CLAUSES), 2)
    assert [CLAUSES[ordered[at]].area for at in (0, len(ordered) // 2)] == ["parallel", "monitor"]


def test_one_clause_module_imports_no_other_area_and_does_not_change_the_order():
    code = (
        "import sys, trainconform.clauses.parallel.failures; "
        "assert 'trainconform.clauses.snapshot.rotation' not in sys.modules; "
        "from trainconform.clauses import CLAUSES; print(*CLAUSES)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == list(CLAUSES), done.stderr
