"""A job that loses power. The filesystem model is stated in `trainconform.faults.power_cuts`."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from trainconform.clause import Level, clause
from trainconform.clauses.crash.save_faults import RecordSave
from trainconform.clauses.crash.saves import record, require_continued, resumed_plan, unless_syncs_are_hidden
from trainconform.faults.history import History
from trainconform.faults.power_cuts import PowerCut, moments, power_cuts
from trainconform.faults.state import FolderState, key_of, restore
from trainconform.harness.verdict import as_control, note, partial, scenario
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.save_cases import (
    EVERY,
    SaveCase,
    require_all_writes_seen,
    require_strace,
)

_LAST_SAVE = 4
_MOST_STATES = 200


@dataclass
class _Restarts:
    """Restarts a job from states of its folder, once from each."""

    trainer: Training
    run: Run
    made: dict[Hashable, Run] = field(default_factory=dict)

    def expect_resumed(self, state: FolderState, earliest: int) -> None:
        if (key := key_of(state)) not in self.made:
            restore(state, self.run.folder)
            self.made[key] = self.trainer.restart(self.run, steps=_LAST_SAVE + EVERY)
        steps = sorted({*range(earliest, _LAST_SAVE + 1, EVERY), self.run.plan.steps})
        expect_resumed(self.made[key], self.run, *steps)


@clause(
    "crash.power-cut",
    Level.STRICT,
    source="ALICE; SQLite, crash tests",
    cost="After a power failure or a kernel crash, the job cannot restart, or has lost saves that it had "
    "finished.",
    cure="fsync each file before it gets its name, and its folder after that. Only then update a pointer in "
    "the same way, delete the old checkpoint, and return.",
)
def power_cut(trainer: Training) -> None:
    """After a power cut, a job restarts without manual repair, from the last save reported done or a later
    one.

    The job is restarted from each folder state that a power cut can leave, in its first saves with a limit of
    1, and in a background save. The states are derived from its system calls, so this needs strace. A save is
    reported done when the next step begins; a background save, when the run ends. Each of the two sweeps ends
    at its first violation.
    """
    require_strace()
    trainer.require_resume()
    with scenario(case := f"a save every {EVERY}, keep 1", independent=True):
        run, recorded = record(trainer, SaveCase(_LAST_SAVE, keep=1).plan, RecordSave(0, whole_run=True))
        marks = {step: recorded.step_marks[step] for step in range(EVERY, _LAST_SAVE + 1, EVERY)}
        _try_power_cuts(_Restarts(trainer, run), case, recorded.history, {0: -1} | marks)
    save = SaveCase(_LAST_SAVE, keep=1, background=True)
    if reason := trainer.lacks(save.plan):
        note(f"left out: {reason}")
        return
    with scenario(case := f"a background save every {EVERY}, keep 1", independent=True):
        earlier, plan = resumed_plan(trainer, save, save.step)
        run, recorded = record(trainer, plan, RecordSave(save.previous, whole_run=True))
        require_continued(earlier, run)
        marks = {save.previous: -1, save.step: len(recorded.history.operations) - 1}
        _try_power_cuts(_Restarts(trainer, run), case, recorded.history, marks)


def _try_power_cuts(restarts: _Restarts, case: str, history: History, marks: dict[int, int]) -> None:
    """`marks` has, for each save's step, the last operation before it is reported done."""
    require_all_writes_seen(history)
    for step, mark in list(marks.items())[1:]:
        with as_control(f"a restart after the save at step {step} fails", see="crash.kill-during-save"):
            restarts.expect_resumed(history.state_after(mark), step)

    def try_each(cuts: list[PowerCut]) -> None:
        for cut in cuts:
            done = max(step for step, mark in marks.items() if mark <= cut.index)
            promise = f"the save at step {done} is done" if done else "no save is done yet"
            where = f"{case}; {promise}; a power cut {cut.where_in(history)}; a restart"
            with unless_syncs_are_hidden(history), scenario(where):
                restarts.expect_resumed(cut.state, done)

    # The loss of a finished save is the plainest finding, so it comes first.
    try_each(power_cuts(history, list(marks.values())[1:2], singles=0))
    cuts = power_cuts(history, {*moments(history), *marks.values()})
    count = min(len(cuts), _MOST_STATES)
    try_each([cuts[(number + 1) * len(cuts) // count - 1] for number in range(count)])
    if count < len(cuts):
        partial(f"{count} of {len(cuts)} states")
    note(f"{case}; states tried: {len(restarts.made)}")
