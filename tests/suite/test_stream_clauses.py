"""The clauses on streams and worker counts take any correct design, and leave older adapters alone."""

import os
import traceback
from dataclasses import replace

import pytest

from faulty.streams import CannotRestoreItsWorkers, ForgetsItsBuffer, KnowsItsWorkers, StartsEachEpochAtItsCut
from plain import PlainLoader
from trainconform.backend import Backend, LoaderPart, LoaderPlan
from trainconform.clauses.resume.refusals import Refusal
from verdicts import judge_all, run_report

STREAM, TWICE, WORKERS = CLAUSES = (
    "resume.shuffled-stream",
    "resume.stream-twice",
    "resume.other-worker-count",
)


def backend(part):
    return type(part.__name__, (Backend,), {"name": "it", "version": "1.0", "loader": lambda _: part()})


@backend
class FromTheLastRelease(PlainLoader):
    supports = ("workers", "shuffle", "drop_last", "ranks", "batches")
    write_shards, build_sharded = LoaderPart.write_shards, LoaderPart.build_sharded


@backend
class RefusesOtherWorkers(KnowsItsWorkers):
    def change(self, loader, saved):
        raise ValueError("keep the number of workers")


@backend
class ReordersTheRest(PlainLoader):
    def batches(self, loader, number):
        return [batch[::-1] if loader.position else batch for batch in super().batches(loader, number)]


@backend
class KnowsItsLastBatch(PlainLoader):
    def get_state(self, loader):
        return loader.position % len(self.batches(loader, 0))


@backend
class RanksDropTheRemainder(PlainLoader):
    def share(self, order, rank, ranks):
        return order[: len(order) // ranks * ranks][rank::ranks]


@backend
class RefusesIdleWorkers(PlainLoader):
    def build_sharded(self, shards, folder, plan):
        if plan.workers > len(shards):
            raise ValueError("there are more workers than shards")
        return super().build_sharded(shards, folder, plan)


@backend
class ShufflesOnlyItsShards(PlainLoader):
    def through_buffer(self, loader, shuffler):
        return super().through_buffer(replace(loader, plan=replace(loader.plan, buffer_size=1)), shuffler)


@backend
class LosesRowsWithNoResume(PlainLoader):
    def batches(self, loader, number):
        return super().batches(loader, number)[loader.workers == 3 :]


@backend
class HasOnlyStreams(PlainLoader):
    streams_only = True


@backend
class HasThreeFaults(StartsEachEpochAtItsCut):
    def set_state(self, loader, state):
        CannotRestoreItsWorkers.set_state(self, loader, state)
        ForgetsItsBuffer.set_state(self, loader, state)
        loader.restored = state


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    monkeypatch.syspath_prepend(request.path.parent)
    monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=os.pathsep)


def judge(name, *clauses):
    return judge_all(f"test_stream_clauses:{name}", *clauses)


def test_an_adapter_that_has_not_opted_in_is_unsupported():
    loader_state, *new = judge("FromTheLastRelease", "resume.loader-state", *CLAUSES)
    assert loader_state.outcome == "pass"
    assert [result.outcome for result in new] == ["unsupported"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "clause", "note"),
    [
        ("RefusesOtherWorkers", WORKERS, "refused with ValueError: keep the number of workers"),
        ("ReordersTheRest", STREAM, "cuts tried: 64"),
        ("KnowsItsLastBatch", STREAM, "cuts tried: 64"),
        ("RanksDropTheRemainder", STREAM, "cuts tried: 64"),
        ("RefusesIdleWorkers", STREAM, "3 workers, an uninterrupted run raised ValueError"),
    ],
)
def test_other_designs_pass(name, clause, note):
    (result,) = judge(name, clause)
    assert result.outcome == "pass", result.message
    assert note in " ".join(result.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "words"),
    [("ShufflesOnlyItsShards", "does not shuffle the rows"), ("LosesRowsWithNoResume", "epoch has 4 lost")],
)
def test_a_failed_control_is_no_pass_and_no_violation(name, words):
    (result,) = judge(name, STREAM)
    assert result.outcome == "not-run" and words in result.message


def test_a_framework_with_only_streams_is_spared_a_samplers_promises():
    spared = ("order-ignores-workers", "draws-ignore-workers", "ranks-partition", "no-short-epoch")
    *results, other = judge("HasOnlyStreams", *(f"loader.{name}" for name in (*spared, "reshuffles")))
    assert {result.message for result in results} == {"the framework has no map-style loader"}
    assert other.outcome == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("known", "unknown"),
    [
        (["rows of the resumed epoch: *"], "rows of the next epoch"),
        (["rows of the * epoch: *"], "it raised IndexError"),
    ],
)
def test_a_known_loss_hides_no_other_fault(known, unknown, tmp_path):
    entry = f'clause = "{STREAM}"\nscenario = "*"\nfinding = {known}\nversions = "*"\nreason = "It is known."'
    (path := tmp_path / "known.toml").write_text(f"format = 2\n[[deviation]]\n{entry}\n")
    _, results = run_report(
        "test_stream_clauses:HasThreeFaults", tmp_path, "--select", STREAM, "--known", path
    )
    assert results[STREAM]["outcome"] == "violation" and unknown in results[STREAM]["message"]


def check(message=None):
    raise ValueError(message) if message else AssertionError


def relayed(action):
    """As torch raises a worker's error."""
    try:
        action()
    except Exception as error:
        raise type(error)(f"Caught it in worker 1 of 2.\nOriginal {traceback.format_exc()}") from None


@pytest.mark.parametrize("in_worker", [False, True])
@pytest.mark.parametrize(
    ("action", "flaw"),
    [
        (lambda: check("the workers\nhave changed"), ""),
        (check, "which has no message"),
        (lambda: check("(2, 1)"), "which has no message"),
        (lambda: {}["worker_2"], "which no check of the state raised"),
        (lambda: [][2], "which no check of the state raised"),
        (lambda: int("compiled code saved 2 workers and has 1"), ""),
    ],
)
def test_a_refusal_is_told_from_an_accident(action, flaw, in_worker):
    with pytest.raises(Exception) as caught:
        relayed(action) if in_worker else action()
    assert Refusal.of(caught.value, LoaderPlan(workers=1, saved_workers=2)).flaw == flaw
