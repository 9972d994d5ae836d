"""The framework's own log of metrics, across restarts and runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainconform.backend import LogRow, NotRun, TrainerPart
from trainconform.clause import Level, clause
from trainconform.comparison import counts
from trainconform.harness.expect import brief, expect, plotted, require
from trainconform.harness.verdict import as_control, scenario
from trainconform.scenarios.training.driver import THREE_EPOCHS, Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.scenarios.training.step_faults import Kill

_PLAN = replace(THREE_EPOCHS, save_every=4, log=True)
_POSITION = "logged step or epoch"


@clause(
    "resume.log-history",
    Level.STRICT,
    source="pytorch-pfn-extras, LogReport; Keras, CSVLogger(append)",
    cost="A preempted job's curves have gaps or duplicates, or a quick test run erases a week's log.",
    cure="Flush rows before their step is saved. On a restart, drop the rows after the saved step. In a new "
    "run, rename the old log.",
)
def log_history(trainer: Training) -> None:
    """After kills and restarts, the framework's metrics log has each step once, and a new run does not erase
    an earlier run's log.

    A save every 4 steps, and SIGKILL after steps 6 and 8. One log, or all the folder's logs together, must
    have the steps or epochs of an uninterrupted run; values are not compared. Then a short run without
    checkpoints starts in a finished job's folder, the relative `./run`. It may be rejected, but each of the
    job's rows must still be in some log.
    """
    finished = trainer.run(replace(_PLAN, directory="./run"))
    rows = max(_logs(trainer, finished), key=len, default=[])
    require(rows, "logs() gives no row after an uninterrupted run with Plan.log")
    expected = [row.position for row in rows]
    require(
        len(set(expected)) == len(expected),
        f"logs() repeats a position of an uninterrupted run: {brief(expected)}",
    )
    trainer.require_resume()
    with scenario("12 steps, a save every 4; SIGKILL after steps 6 and 8; restarts", independent=True):
        logs = [[row.position for row in log] for log in _logs(trainer, _killed_twice(trainer))]
        together = sorted(position for log in logs for position in log)
        found = " and ".join(brief(log) for log in logs if log) or "no row"
        with plotted(_POSITION, counts("log rows", "in all the logs", expected, together)):
            expect(expected in [*logs, together], "rows of the log", brief(expected), found)
    with scenario("a finished job of 12 steps; a new run of 4 in its folder", independent=True):
        # Different data and scores, so that the new rows cannot be mistaken for the job's.
        trial = replace(finished.plan, steps=4, save_every=None, keep=None, data_seed=2)
        trainer.run(trial, RunOptions(may_raise=True, best_step=100), "the new run")
        left = {row for log in _logs(trainer, finished) for row in log}
        lost = [row.position for row in rows if row not in left]
        kept = [row.position for row in rows if row in left]
        with plotted(_POSITION, counts("log rows", "those of the finished job", expected, kept)):
            expect(
                not lost, "rows of the finished job", "all of them, in some log", f"{brief(lost)} are gone"
            )


def _killed_twice(trainer: Training) -> Run:
    """Returns the last restart. A job that resumes wrongly is `not-run`, since its log would differ too."""
    first = trainer.run(_PLAN, RunOptions(Kill(6)))
    with as_control("the job does not restart", see="resume.step-count"):
        second = trainer.restart(first, RunOptions(Kill(8)))
        expect_resumed(second, first, 4, 0)
        third = trainer.restart(second)
        expect_resumed(third, second, 8, 4)
    if (last := third.last_step) != _PLAN.steps:
        raise NotRun(f"the restarted job ends at step {last}; see resume.step-count")
    return third


def _logs(trainer: Training, run: Run) -> list[list[LogRow]]:
    return trainer.call(read_logs, trainer.folder / run.folder)


def read_logs(part: TrainerPart, directory: Path) -> list[list[LogRow]]:
    logs = part.logs(directory)
    require(
        isinstance(logs, Sequence)
        and all(isinstance(log, Sequence) and all(isinstance(row, LogRow) for row in log) for log in logs),
        f"logs() must return a list of lists of LogRow; found {brief(logs)}",
    )
    return [list(log) for log in logs]
