"""Saves in which the disk reports an I/O error to a sync."""

from dataclasses import replace
from pathlib import Path

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.clauses.crash.failed_saves import first_to_fire, with_weights_of
from trainconform.clauses.crash.save_faults import RecordSave, SaveRecording
from trainconform.clauses.crash.saves import Point, record, resumed_plan, unless_syncs_are_hidden
from trainconform.faults.power_cuts import without_failed_syncs
from trainconform.faults.state import restore, take
from trainconform.faults.targets import any_name
from trainconform.faults.write_faults import FailedInEachThread, can_fail_to_sync
from trainconform.harness.verdict import Violation, note, partial, sweep
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.save_cases import (
    EVERY,
    SaveCase,
    require_all_writes_seen,
    require_strace,
)

_SAVE = SaveCase(4, keep=1)


@clause(
    "crash.sync-error",
    Level.STRICT,
    source="PostgreSQL, data_sync_retry",
    cost="The job deletes its good checkpoint for one that never reached the disk, and nobody is told.",
    cure="Let the error end the save, before anything is renamed or deleted. Do not just retry the sync: "
    "Linux has dropped the data. On a folder, ignore only EINVAL and ENOTSUP.",
)
def sync_error(trainer: Training) -> None:
    """A failed `fsync` raises, and a restart resumes from the last good checkpoint.

    Each sync of a save at a limit of 1 fails in turn with `EIO`, also in a background save. The restart is
    tried with and without what that sync should have written; data stays lost after a retry, unless it is
    written again. The run need not raise if both restarts resume from the new checkpoint. This needs
    strace. The result is `not-run` if the save makes no sync: see crash.power-cut.
    """
    require_strace()
    trainer.require_resume()
    with sweep("restarts after a failed sync") as point:
        plan = replace(_SAVE.plan, steps=_SAVE.step, directory=trainer.new_directory())
        tried = _fail_each_sync(trainer, point, _SAVE, plan)
        background = replace(_SAVE, background=True)
        if reason := trainer.lacks(background.plan):
            note(f"left out: {reason}")
        else:
            plan = resumed_plan(trainer, background, background.step)[1]
            tried &= _fail_each_sync(trainer, point, background, plan)
    if not tried:
        raise NotRun("a save makes no sync that could be failed; see crash.power-cut")


def _fail_each_sync(trainer: Training, point: Point, save: SaveCase, plan: Plan) -> bool:
    """Returns whether any sync was failed."""
    start, tried = take(Path(plan.directory)), False
    plain, recorded = record(trainer, plan, RecordSave(save.step - 1))
    require_all_writes_seen(recorded.history)
    syncs = list(filter(can_fail_to_sync, recorded.history.operations))
    by_number = {(each.call.name, each.call.ordinal): each for each in syncs if each.call}
    if len({each.call.thread for each in syncs if each.call}) > 1:
        partial("several threads sync, so not every sync could be failed alone")
    for name, ordinal in sorted(by_number):
        restore(start, plain.folder)
        fault = FailedInEachThread.at(recorded.history, by_number[name, ordinal], syncs, any_name)
        if (outcome := first_to_fire(trainer, plan, save.step, [fault])) is None:
            partial("some syncs differ from run to run, and could not be made to fail")
            continue
        tried = True
        if isinstance(outcome, Violation):
            with point(f"{save}, {name} number {ordinal} fails with EIO"):
                raise outcome
        else:
            _expect_reported_and_resumable(trainer, point, save, outcome, with_weights_of(plain, outcome))
    return tried


def _expect_reported_and_resumable(
    trainer: Training, point: Point, save: SaveCase, run: Run, expected: Run
) -> None:
    recorded: SaveRecording = run.fault_reports[0]
    history = recorded.history
    require_all_writes_seen(history)
    states = {"a restart": history.end}
    if (left := without_failed_syncs(history, len(history.operations) - 1)) != history.end:
        states["what that sync should have written is lost; a restart"] = left
    if (
        left := without_failed_syncs(history, len(history.operations) - 1, keep_names=True)
    ) not in states.values():
        states["the data that it should have written is lost, and no name; a restart"] = left
    ending = "the run raises" if run.end.raised else "the run returns as if it had saved"
    steps = [save.previous, save.step] if run.end.raised else [save.step]
    for restart, state in states.items():
        with point(f"{save}, {recorded.fault}; {ending}; {restart}"), unless_syncs_are_hidden(history):
            restore(state, run.folder)
            expect_resumed(trainer.restart(run, steps=save.step + EVERY), expected, *steps)
