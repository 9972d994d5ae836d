"""The `modes` and `graph` clauses give a verdict only on a graph, and ask for no one design."""

import pytest

from trainconform.clauses import CLAUSES
from verdicts import judge_all

MODES = [clause.id for clause in CLAUSES.values() if clause.area == "modes"]
CORE = [*MODES, "graph.export-round-trip", "graph.prunes-unused"]


def outcomes(backend, *clauses):
    return {result.clause: result.outcome for result in judge_all(f"odd_graphs:{backend}", *clauses)}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["WarmsUp", "RoundsOtherwise"])
def test_a_compilers_habits_are_no_violation(backend):
    results = judge_all(f"odd_graphs:{backend}", *CORE)
    assert [result.message for result in results if result.outcome != "pass"] == []


def test_a_graph_mode_that_runs_eagerly_passes_nothing():
    for result in judge_all("odd_graphs:NeverCaptures", *MODES):
        assert result.outcome == "not-run", result.clause
        assert "no graph was measured" in result.message


def test_a_refused_change_passes_but_a_model_that_never_ran_does_not():
    clause = "modes.sees-python-state"
    (result,) = judge_all("odd_graphs:RefusesChanges", clause)
    assert result.outcome == "pass"
    assert "graph mode refuses a change of a global, with RuntimeError" in result.notes
    assert outcomes("CapturesNoFactor", clause) == {clause: "not-run"}


def test_a_fallback_in_training_alone_is_seen():
    assert outcomes("EagerInTraining", "modes.train-eval") == {"modes.train-eval": "not-run"}


@pytest.mark.parametrize(
    ("backend", "clause", "words"),
    [
        ("AlwaysCaptured", "modes.same-results", "must call mark_python()"),
        ("OtherModel", "modes.same-results", "the control fails (eager mode: an MLP, batch 1)"),
        ("OtherModel", "graph.export-round-trip", "the control fails"),
        ("IgnoresTheFactor", "modes.sees-python-state", "the control fails"),
        ("MisspeltOperator", "modes.operator-outputs", "softmax"),
        ("ListsNoOperations", "graph.prunes-unused", "must list each operation"),
    ],
)
def test_an_adapters_mistake_is_an_error(backend, clause, words):
    (result,) = judge_all(f"odd_graphs:{backend}", clause)
    assert result.outcome == "error"
    assert words in result.message


def test_a_fault_of_every_graph_is_not_blamed_on_each_clause():
    found = outcomes("WrongInAnyGraph", *MODES)
    violated = {clause for clause, outcome in found.items() if outcome == "violation"}
    assert violated == {"modes.same-results", "modes.operator-outputs"}
    assert set(found.values()) == {"violation", "not-run"}


def test_the_required_methods_are_enough_for_two_clauses():
    passing = dict.fromkeys(["modes.same-results", "modes.bad-arguments"], "pass")
    assert outcomes("Least", *CORE) == dict.fromkeys(CORE, "unsupported") | passing
