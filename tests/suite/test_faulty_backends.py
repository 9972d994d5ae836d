import pytest

from faulty import FAULTS
from trainconform.clauses import CLAUSES
from trainconform.faults import strace
from verdicts import judge_all

# These wait out the patience, so theirs is short.
WAITS = ("it hung", "it comes", "they end after", "actual: processes", "actual: threads", "shared-memory")
WAITS += ("it still runs", "expected the handler's exception", "what the ranks do", "; rank 1 is at step")


def test_every_clause_has_a_faulty_backend():
    assert {fault.clause for fault in FAULTS.values()} == set(CLAUSES)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_backend_fails_its_clause_for_its_own_reason(name):
    fault = FAULTS[name]
    if fault.needs_strace and strace.why_unavailable():
        pytest.skip(strace.why_unavailable())
    patience = 3 if any(words in fault.evidence for words in WAITS) else None
    (result,) = judge_all(f"faulty:{name}", fault.clause, patience=patience)
    assert result.outcome == "violation", f"{result.message}\n{result.output}"
    assert fault.evidence in f"{result.scenario} {result.message}"
    assert result.scenario and result.expected and result.actual
