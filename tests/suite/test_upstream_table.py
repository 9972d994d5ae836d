import re

from trainconform.clauses import CLAUSES
from verdicts import TESTS

LINES = (TESTS.parent / "docs/spec.md").read_text().splitlines()
ROWS = [line.strip("|").split("|") for line in LINES if line.startswith("|") and "`test_" in line]


def test_each_upstream_test_has_clauses_and_they_exist():
    # Seven tests in four whole files, and sixteen that ran in two modes.
    assert len({test for test, _, _ in ROWS}) == 23
    for test, _, clauses in ROWS:
        named = re.findall(r"`(.*?)`", clauses)
        assert named, test
        assert [clause for clause in named if clause not in CLAUSES] == []
