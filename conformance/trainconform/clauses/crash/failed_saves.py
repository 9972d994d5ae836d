"""Runs an adapter's job once for each way in which the writes of one save can fail."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from trainconform.clauses.crash.save_faults import (
    MISSED,
    FillDisk,
    LockFolder,
    Record,
    Recorded,
    RecordFailure,
)
from trainconform.clauses.crash.saves import SaveCase, record, require_sight, sizes_to_cut_at
from trainconform.faults.history import History, Kind
from trainconform.faults.state import files_under, take
from trainconform.faults.write_faults import FullDisk, Trigger, WriteFault, can_fail, ways_to_fail
from trainconform.harness.verdict import Violation, partial
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import Script
from trainconform.scenarios.training.runs import Run
from trainconform.scenarios.training.step_faults import Fault

_TRIES_TO_HIT = 2
_OPENS = (Kind.CREATE, Kind.APPEND, Kind.UPDATE)


@dataclass(frozen=True)
class FailedSave:
    failure: str
    outcome: Run | Violation

    def run(self) -> Run:
        """Call it inside the failure's scenario, since a run that hung or died raises its violation here."""
        if isinstance(self.outcome, Violation):
            raise self.outcome
        return self.outcome


@dataclass(frozen=True)
class _SteadyNames:
    """A `Pattern` that keeps the names that two runs share, and takes all others for one."""

    names: frozenset[str]

    @classmethod
    def of(cls, *histories: History) -> "_SteadyNames":
        names = [{name for each in run.operations for name in (each.name, each.source)} for run in histories]
        return cls(frozenset(set.intersection(*names)))

    def __call__(self, name: str) -> str:
        return name if name in self.names else "*"


def failed_saves(trainer: Training, save: SaveCase) -> Iterator[FailedSave]:
    # It also fills any cache of compiled kernels, whose writes the faults would otherwise meet first.
    plain, recorded = record(trainer, save.plan, Record(save.step - 1))
    for each in _failed_saves(trainer, save, plain, recorded.history):
        if isinstance(run := each.outcome, Run) and run.end.raised and run.repeats(plain):
            # The snapshot may be whole after all. Only the control run saw the weights that it must hold.
            each = replace(each, outcome=replace(run, events=plain.events))
        yield each


def _failed_saves(trainer: Training, save: SaveCase, plain: Run, first: History) -> Iterator[FailedSave]:
    at = save.step - 1
    written = files_under(take(plain.folder), trainer.snapshots(plain)[-1].path.relative_to(plain.folder))
    yield FailedSave("the folder becomes read-only (EACCES)", _outcome(trainer, save, LockFolder(at)))
    for size in [0, *sizes_to_cut_at({}, written)]:
        yield FailedSave(
            f"the disk is full at byte {size} of a file", _outcome(trainer, save, FillDisk(at, size))
        )
    history = record(trainer, save.plan, Record(at))[1].history
    require_sight(history)
    pattern, operations = _SteadyNames.of(first, history), history.operations
    # A limit on size alone cannot reach a small file that follows a larger one.
    for index in [index for index, each in enumerate(operations) if each.kind in _OPENS][1:]:
        fault = FullDisk(Trigger.at(history, index, pattern), 0, lasting=True)
        if outcome := _first_to_strike(trainer, save, [fault]):
            yield FailedSave(f"the disk is full after `{operations[index]}`", outcome)
    for index in (index for index, each in enumerate(operations) if can_fail(each)):
        ways = list(ways_to_fail(history, index, pattern, alone=True)) * _TRIES_TO_HIT
        if outcome := _first_to_strike(trainer, save, ways):
            hit = outcome.struck[0].fault if isinstance(outcome, Run) else f"`{operations[index]}` fails"
            yield FailedSave(str(hit), outcome)
        else:
            partial("some calls differ from run to run, and could not be failed singly")


def _outcome(trainer: Training, save: SaveCase, fault: Fault) -> Run | Violation:
    try:
        return trainer.run(save.plan, Script(fault))
    except Violation as violation:
        return violation


def _first_to_strike(
    trainer: Training, save: SaveCase, faults: Iterable[WriteFault]
) -> Run | Violation | None:
    """A device's driver makes the same calls on files of its own, so a fault may miss. That is no verdict."""
    missed = trainer.folder / MISSED
    for fault in faults:
        missed.unlink(missing_ok=True)
        outcome = _outcome(trainer, save, RecordFailure(save.step - 1, fault))
        if isinstance(outcome, Violation):
            if not missed.exists():
                return outcome
            continue
        recorded: Recorded = outcome.struck[0]
        if (recorded.fault and recorded.fault.struck) or (recorded.was_full and recorded.history.partial):
            return outcome
    return None
