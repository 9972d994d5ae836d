import pytest

from faulty import FAULTS
from trainconform.clauses import RUN_CLAUSES
from trainconform.comparison import differs
from trainconform.faults import strace
from trainconform.stores import running_store
from verdicts import judge_all

# These wait out the patience, so theirs is short.
WAITS = ("it hung", "it comes", "they end after", "actual: processes", "actual: threads", "shared-memory")
WAITS += ("it still runs", "expected the handler's exception", "what the ranks do", "; rank 1 is at step")
ON_A_STORE = [name for name, fault in FAULTS.items() if fault.backend.stores]


def test_every_clause_has_a_faulty_backend():
    assert {fault.clause for fault in FAULTS.values()} == set(RUN_CLAUSES)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in FAULTS if name not in ON_A_STORE])
def test_a_faulty_backend_fails_its_clause_for_its_own_reason(name):
    fault = FAULTS[name]
    if fault.needs_strace and strace.why_unavailable():
        pytest.skip(strace.why_unavailable())
    patience = 3 if any(words in fault.evidence for words in WAITS) else None
    (result,) = judge_all(f"faulty:{name}", fault.clause, patience=patience)
    assert_caught(result, fault)


@pytest.mark.slow
@pytest.mark.s3
@pytest.mark.parametrize("name", ON_A_STORE)
def test_a_fault_on_a_store_fails_its_clause_for_its_own_reason(name, moto):
    (result,) = judge_all(f"faulty:{name}", FAULTS[name].clause, on=moto)
    assert_caught(result, FAULTS[name])


@pytest.fixture(scope="module")
def moto():
    with running_store("s3") as store:
        yield store


def assert_plotted(result):
    """The plot shows a difference at the step that it marks, which is the one that the text names."""
    comparison = result.comparison
    if comparison is None:
        assert result.expected == "it succeeds" or "refusal" in result.subject, result.message
        return
    first = comparison["first"]
    at_first = [point for each in comparison["series"] for point in each["points"] if point["at"] == first]
    assert any(map(differs, at_first)), result.message
    assert not result.subject.startswith("step ") or result.subject.startswith(f"step {first},")


def assert_caught(result, fault):
    if result.area == "resume" and result.outcome == "violation":
        assert_plotted(result)
    assert result.outcome == "violation", f"{result.message}\n{result.output}"
    assert fault.evidence in f"{result.scenario} {result.message}"
    assert result.scenario and result.expected and result.actual
