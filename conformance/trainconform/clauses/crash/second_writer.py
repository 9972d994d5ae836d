"""Two jobs that write to the same checkpoint folder."""

import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

from trainconform.backend import Plan
from trainconform.clause import Level, clause
from trainconform.harness import link
from trainconform.harness.expect import expect, require
from trainconform.harness.second_process import SecondProcess
from trainconform.harness.verdict import attempt, note, scenario
from trainconform.harness.waiting import wait_until
from trainconform.scenarios.training.driver import Training
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import expect_resumed
from trainconform.scenarios.training.save_cases import EVERY
from trainconform.scenarios.training.step_faults import RunJob, StepFault, report

_FINISHED = "ran to its end"
_SECOND_JOBS_END = 10


@dataclass
class _SecondJob(StepFault):
    """Pauses the run while another job runs in its folder. Reports how the other job ended."""

    other: Callable[[Plan], Plan]

    def fork(self, plan: Plan, make_trainer: Callable[[], RunJob]) -> None:
        def run(train: RunJob) -> int:
            link.disconnect()
            return 0 if attempt(lambda: train(self.other(plan)))[1] is None else 3

        self._job = SecondProcess(make_trainer, run)

    def prepare(self, plan: Plan) -> None:
        self._job.wait_until_ready()

    def begin(self) -> None:
        self._job.trigger()
        wait_until(lambda: self._job.poll() is not None)
        self._job.kill()
        report({0: _FINISHED, 3: "raised an error", -signal.SIGKILL: "waited"}.get(self._job.wait()))


def _another_job(plan: Plan) -> Plan:
    return replace(plan, resume=True, steps=_SECOND_JOBS_END, data_seed=2)


@clause(
    "crash.second-writer",
    Level.STRICT,
    source="PaddleSpeech, Snapshot.save_checkpoint_and_update",
    cost="A job requeued while still running, or a wrong path, mixes two runs in one folder.",
    cure="For the whole run, hold a lock that is released when its owner dies, such as flock.",
)
def second_writer(trainer: Training) -> None:
    """A second job in the same folder is either rejected or harmless.

    The first job is paused while a second, with different data, runs, raises or blocks. The first must then
    finish, and its restart must resume from its own last checkpoint. An object store has no lock that ends
    with its owner, so there the second job may also take over: the first must then raise, and a restart must
    resume from the second's last checkpoint.
    """
    trainer.require_resume()
    with scenario(
        "keep 2; after 5 steps a job is paused, while another starts in its folder; it goes on to 6"
    ):
        options = RunOptions(_SecondJob(5, _another_job), may_raise=trainer.store is not None)
        run = trainer.run(Plan(steps=6, save_every=EVERY, keep=2), options, "the first job")
        require(run.fault_reports[0], "the second job could not be started")
        note(f"the second job {run.fault_reports[0]}")
        if raised := run.end.raised:
            expect(run.fault_reports[0] == _FINISHED, "the first job", "it succeeds", f"it raised {raised}")
            note("the second job took over, and the first raised")
        expect_resumed(trainer.restart(run, steps=12), run, _SECOND_JOBS_END if raised else 6)
