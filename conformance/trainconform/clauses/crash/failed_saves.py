"""Runs an adapter's job once for each way in which the writes of one save can fail."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from trainconform.backend import Plan
from trainconform.clauses.crash.save_faults import (
    MISSED,
    FillDisk,
    LockFolder,
    RecordFailedSave,
    RecordSave,
    SaveRecording,
)
from trainconform.clauses.crash.saves import StableNames, record, sizes_to_cut_at
from trainconform.faults.history import History, Kind
from trainconform.faults.state import files_under, take
from trainconform.faults.write_faults import FullDisk, Trigger, WriteFault, can_fail, ways_to_fail
from trainconform.harness.verdict import Violation, partial
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run
from trainconform.scenarios.training.save_cases import SaveCase, require_all_writes_seen
from trainconform.scenarios.training.step_faults import StepFault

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


def failed_saves(trainer: Training, save: SaveCase) -> Iterator[FailedSave]:
    # This also fills any kernel cache, whose writes the faults would otherwise hit first.
    plain, recorded = record(trainer, save.plan, RecordSave(save.step - 1))
    for each in _failed_saves(trainer, save, plain, recorded.history):
        yield (
            replace(each, outcome=with_weights_of(plain, run))
            if isinstance(run := each.outcome, Run)
            else each
        )


def with_weights_of(plain: Run, run: Run) -> Run:
    """The snapshot may be complete anyway, and only the control run saw the weights that it must hold."""
    if not (run.end.raised and run.repeats(plain)):
        return run
    return replace(run, events=plain.events, end=replace(run.end, weights=plain.end.weights))


def _failed_saves(trainer: Training, save: SaveCase, plain: Run, first: History) -> Iterator[FailedSave]:
    at = save.step - 1
    written = files_under(take(plain.folder), trainer.snapshots(plain)[-1].path.relative_to(plain.folder))
    yield FailedSave("the folder becomes read-only (EACCES)", _outcome(trainer, save.plan, LockFolder(at)))
    for size in [0, *sizes_to_cut_at({}, written)]:
        yield FailedSave(
            f"the disk is full at byte {size} of a file", _outcome(trainer, save.plan, FillDisk(at, size))
        )
    history = record(trainer, save.plan, RecordSave(at))[1].history
    require_all_writes_seen(history)
    pattern, operations = StableNames.of(first, history), history.operations
    # A file size limit alone cannot fail a small file that is written after a larger one.
    for index in [index for index, each in enumerate(operations) if each.kind in _OPENS][1:]:
        fault = FullDisk(Trigger.at(history, index, pattern), 0, lasting=True)
        if outcome := first_to_fire(trainer, save.plan, save.step, [fault]):
            yield FailedSave(f"the disk is full after `{operations[index]}`", outcome)
    for index in (index for index, each in enumerate(operations) if can_fail(each)):
        ways = list(ways_to_fail(history, index, pattern, alone=True)) * _TRIES_TO_HIT
        if outcome := first_to_fire(trainer, save.plan, save.step, ways):
            hit = (
                outcome.fault_reports[0].fault if isinstance(outcome, Run) else f"`{operations[index]}` fails"
            )
            yield FailedSave(str(hit), outcome)
        else:
            partial("some calls differ from run to run, and could not be made to fail one at a time")


def _outcome(trainer: Training, plan: Plan, fault: StepFault) -> Run | Violation:
    try:
        return trainer.run(plan, RunOptions(fault))
    except Violation as violation:
        return violation


def first_to_fire(
    trainer: Training, plan: Plan, step: int, faults: Iterable[WriteFault]
) -> Run | Violation | None:
    """Skips faults that miss, as when they hit a GPU driver's calls on its own files."""
    missed = trainer.folder / MISSED
    for fault in faults:
        missed.unlink(missing_ok=True)
        outcome = _outcome(trainer, plan, RecordFailedSave(step - 1, fault))
        if isinstance(outcome, Violation):
            if not missed.exists():
                return outcome
            continue
        recorded: SaveRecording = outcome.fault_reports[0]
        if (recorded.fault and recorded.fault.struck) or (recorded.was_full and recorded.history.partial):
            return outcome
    return None
