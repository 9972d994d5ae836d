"""A job that starts on a new machine, and has only the store's listing to go by."""

import time
from dataclasses import dataclass, replace

from trainconform.backend import NotRun, Plan, Unsupported
from trainconform.clause import Level, clause
from trainconform.faults.state import restore, take
from trainconform.harness.expect import expect_equal
from trainconform.harness.verdict import note, partial, sweep
from trainconform.scenarios.training.on_store import BACKOFF_FACTOR, StoreTraining
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import expect_resumed
from trainconform.scenarios.training.step_faults import StepFault
from trainconform.stores import Failure, Request, Store

_OUTAGES = [
    ("every request is refused with 403", Failure.DENIED, False),
    ("every listing is refused with 403", Failure.DENIED, True),
    ("the bucket does not exist", Failure.NO_SUCH_BUCKET, False),
    ("every request gets 500", Failure.INTERNAL_ERROR, False),
    ("every connection is dropped", Failure.DROPPED, False),
]


@clause(
    "store.resumes",
    Level.CORE,
    source='Lightning, fit(ckpt_path="last"); Amazon S3, ListObjectsV2',
    cost="Each preemption sends the job back to an old step or to step 0, or old checkpoints pile up.",
    cure="List the prefix to its last page, order the checkpoints by step, and keep the URL's scheme on what "
    "the listing returns.",
)
def resumes(trainer: StoreTraining) -> None:
    """A job on an object store finds its newest checkpoint and rotates, also when listings come in pages.

    The checkpoints are those of steps 8, 10 and 12, so that the newest is not the last key. The restart has
    an empty local disk. It is repeated with at most 2 keys to a page, and with 1: a store may always return
    fewer keys than were asked for.
    """
    run = trainer.run(Plan(steps=12, save_every=2, keep=3))
    left, rotates = take(run.folder), _rotates(trainer)
    with sweep("restarts") as point:
        for size in (None, 2, 1):
            listings = f"listings come in pages of {size}" if size else "listings come whole"
            with point(f"12 steps, a save every 2, keep 3; {listings}; a restart to 16"):
                restore(left, run.folder)
                plan = replace(run.plan, resume=True, steps=16)
                restart, recording = trainer.recorded(plan, RunOptions(), page_size=size)
                expect_resumed(restart, run, 12)
                if rotates:
                    expect_equal(trainer.steps_left(restart), [12, 14, 16], "snapshots left")
                if size == 1 and not any(each.truncated for each in recording.requests):
                    note("no listing of the job's had a second page")


def _rotates(trainer: StoreTraining) -> bool:
    try:
        trainer.require_rotation()
    except Unsupported as reason:
        note(f"rotation is left out: {reason}")
        return False
    return True


@dataclass
class _Outage:
    """It ends after `seconds`, since a job may rightly wait for the store."""

    failure: Failure
    listings_only: bool
    seconds: float
    began: float | None = None

    def __call__(self, request: Request) -> Failure | None:
        if self.listings_only and not request.lists:
            return None
        self.began = self.began or time.monotonic()
        return self.failure if time.monotonic() - self.began < self.seconds else None


@dataclass
class _EndOutage(StepFault):
    """Once the job trains, the verdict is known."""

    store: Store
    may_raise = True
    must_fire = False

    def next_step(self, done: int) -> None:
        self.store.inject(None)


@clause(
    "store.unreachable",
    Level.CORE,
    source="fsspec, AbstractFileSystem.exists",
    cost="Expired keys or a short outage send the job back to step 0, and its saves then replace the good "
    "ones.",
    cure="Only a listing that succeeds and is empty means a new job. Let every other error propagate.",
)
def unreachable(trainer: StoreTraining) -> None:
    """If the store cannot be listed at the start, the job fails. It does not begin again from step 0.

    At a restart, every request is refused, or only the listings; the bucket is missing; every request gets a
    500; or every connection is dropped. The job must raise before its first update, or resume from its newest
    checkpoint. It may also wait: an outage ends after three times the hang timeout, and the result is then
    partial.
    """
    trainer.require_resume()
    run = trainer.run(Plan(steps=4, save_every=2, keep=2))
    left, plan = take(run.folder), replace(run.plan, resume=True, steps=6)
    seconds = BACKOFF_FACTOR / 2 * trainer.client.hang_timeout
    with sweep("outages") as point:
        for what, failure, listings_only in _OUTAGES:
            with point(f"4 steps, a save every 2; {what}; a restart"):
                restore(left, run.folder)
                outage = _Outage(failure, listings_only, seconds)
                restart, recording = trainer.recorded(plan, RunOptions(_EndOutage(-1, trainer.store)), outage)
                if restart.updates or not restart.end.raised:
                    expect_resumed(restart, run, 4)
                elif not recording.struck:
                    raise NotRun(f"the restart raised before it met the outage: {restart.end.raised}")
                if restart.updates and not listings_only:
                    partial(f"outages of {seconds:g} s, one of which the job waited out")
