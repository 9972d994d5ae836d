"""The clauses on sharded saves accept every correct design, and judge no other clause's fault."""

from pathlib import Path

import pytest

from verdicts import judge_all, needs_strace

pytestmark = [needs_strace, pytest.mark.slow]


@pytest.fixture(autouse=True)
def designs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)


@pytest.mark.parametrize(
    ("design", "outcomes"),
    [
        (
            "GathersOnFirstRank",
            {
                "kill-during-save": "pass",
                "write-error": "pass",
                "no-mixed-steps": "unsupported",
                "damaged-shard": "unsupported",
                "async-isolated": "unsupported",
            },
        ),
        ("SharesOneFile", {"write-error": "pass", "no-mixed-steps": "pass", "damaged-shard": "pass"}),
        ("HasNoCommit", {"kill-during-save": "pass", "write-error": "pass", "no-mixed-steps": "pass"}),
        (
            "WritesInTheTemporaryFolder",
            {"kill-during-save": "pass", "write-error": "pass", "no-mixed-steps": "pass"},
        ),
        ("WritesOutOfSight", {"write-error": "not-run"}),
        ("TrainsOnceInAProcess", {"write-error": "pass"}),
        ("WarnsOfDamage", {"damaged-shard": "pass"}),
    ],
)
def test_another_design_is_no_violation(design, outcomes):
    results = judge_all(f"rank_designs:{design}", *(f"parallel.{clause}" for clause in outcomes))
    found = {clause: each.outcome for clause, each in zip(outcomes, results, strict=True)}
    assert found == outcomes, [(each.scenario, each.message) for each in results]
    assert not any(each.partial for each in results)


@pytest.mark.parametrize(
    ("backend", "clause", "outcome"),
    [
        ("rank_designs:Nondeterministic", "write-error", "not-run"),
        ("faulty:RestoresMomentsOnFirstRank", "write-error", "not-run"),
        ("rank_designs:ForgetsItsMoments", "write-error", "pass"),
        ("faulty:ResumesFirstRanksGenerator", "async-isolated", "pass"),
        ("faulty:ForgetsTheSamplersEpoch", "damaged-shard", "pass"),
    ],
)
def test_an_inexact_resume_is_not_blamed_on_the_fault(backend, clause, outcome):
    (result,) = judge_all(backend, f"parallel.{clause}")
    assert result.outcome == outcome, (result.scenario, result.message)
