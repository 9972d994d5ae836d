"""On SIGTERM or SIGINT, a job must save before it exits."""

from trainconform.clause import Level, clause
from trainconform.clauses.resume.restarts import (
    SECOND_EPOCH,
    STOP_POINTS,
    describe_plan,
    uninterrupted_run,
    with_everything,
)
from trainconform.comparison import counts
from trainconform.harness.expect import brief, expect, plotted
from trainconform.harness.verdict import sweep
from trainconform.scenarios.both_modes import Mode, in_both_modes
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.plots import plotting
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import expect_resumed
from trainconform.scenarios.training.step_faults import Interrupt, Terminate
from trainconform.scenarios.training.trajectory import Aspect, expect_same_trajectory


@clause(
    "resume.sigterm",
    Level.STRICT,
    source="PaddleSpeech, Trainer.run",
    cost="Preemption loses all work since the last regular save.",
    cure="Set a flag in the signal handler. At the end of the step, save and exit.",
)
@in_both_modes
def sigterm(trainer: Training, mode: Mode) -> None:
    """On SIGTERM a job saves at the end of a step and exits, and the resumed run is exact.

    The signal arrives at the start of each step of the second epoch (in graph mode, only the first), long
    before a regular save. The job may take up to two more steps, and may exit in any way. If its handler
    starts a timer of up to 5 seconds, the step waits for it.
    """
    _signal_and_resume(trainer, Terminate, "SIGTERM", mode)


@clause(
    "resume.interrupt",
    Level.STRICT,
    source="Lightning, ModelCheckpoint(save_on_exception)",
    cost="Stopping the job by hand loses all work since the last regular save.",
    cure="Set a flag on the first SIGINT, as for SIGTERM. At the end of the step, save and exit.",
)
def interrupt(trainer: Training) -> None:
    """Even with saving on failure off, Ctrl-C loses no finished step, and the resumed run is exact.

    One SIGINT is sent to the job's process, with the timing and rules of resume.sigterm. The job may finish
    or drop the current step.
    """
    _signal_and_resume(trainer, Interrupt, "SIGINT", Mode.EAGER)


def _signal_and_resume(trainer: Training, fault: type[Terminate], name: str, mode: Mode) -> None:
    trainer.require_loop()
    trainer.require_resume(mode.graph)
    plan = with_everything(trainer, 100, mode)
    uninterrupted = uninterrupted_run(trainer, plan, Aspect.ALL)
    with sweep(STOP_POINTS[mode]) as point:
        for step in SECOND_EPOCH[:1] if mode.graph else SECOND_EPOCH:
            with point(f"{describe_plan(plan)}; {name} in step {step}; a restart"):
                run = trainer.run(plan, RunOptions(fault(step - 1)))
                last = run.last_step
                made = counts("steps", "those that the job begins", range(1, step + 3), range(1, last + 1))
                with plotted("step", made):
                    expect(
                        last <= step + 2, "the last step", f"step {step}, or up to two later", f"step {last}"
                    )
                left = trainer.steps_left(run)
                saved = [each for each in left if each >= step - 1]
                with plotted("step", counts("snapshots", "those left after the signal", [*left, step], left)):
                    expect(saved, "snapshots left", f"one of step {step}", brief(left))
                restart = trainer.restart(run)
                with plotting(restart, uninterrupted, saved[-1]):
                    expect_resumed(restart, uninterrupted, saved[-1])
                expect_same_trajectory(restart, uninterrupted)
