"""A clause grades only what the framework does, and takes any correct design of it."""

import pytest

from plain import PlainBackend, PlainTrainer
from plain.forking import ForkingTrainer
from trainconform.clauses import CLAUSES
from verdicts import judge_all

ON_THE_LOOP = [clause for clause in CLAUSES if clause.startswith("trainer.")]
ON_THE_LOOP += ["resume.step-count", "resume.triggers-once", "resume.sigterm"]


class _UsersLoop(PlainTrainer):
    has_loop = False


class _WaitsForItsFork(ForkingTrainer):
    def save(self):
        super().save()
        self.wait()


class UsersLoop(PlainBackend):
    paddle_conventions = True

    def trainer(self):
        return _UsersLoop()


class SavesInAFork(PlainBackend):
    def trainer(self):
        return ForkingTrainer()


class WaitsForItsFork(PlainBackend):
    def trainer(self):
        return _WaitsForItsFork()


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)


def test_a_loop_of_the_adapters_own_earns_no_verdict():
    *on_the_loop, other = judge_all("test_fair_clauses:UsersLoop", *ON_THE_LOOP, "resume.optimizer")
    assert {(result.outcome, result.message) for result in on_the_loop} == {
        ("unsupported", "the framework leaves the loop to its user")
    }
    assert other.outcome == "pass"


def test_a_save_that_a_fork_writes_is_isolated():
    (result,) = judge_all("test_fair_clauses:SavesInAFork", "snapshot.async-isolated")
    assert result.outcome == "pass", result.message


def test_a_fork_that_training_waits_for_is_let_go():
    (result,) = judge_all("test_fair_clauses:WaitsForItsFork", "snapshot.async-isolated")
    assert result.outcome == "not-run", result.message
    assert "could not be made to overlap" in result.message
