"""Requests that fail, and would succeed if they were sent again."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from trainconform.backend import NotRun, Plan
from trainconform.clause import Level, clause
from trainconform.faults.state import key_of, restore, take
from trainconform.harness.expect import expect
from trainconform.harness.notices import news
from trainconform.harness.verdict import Violation, note, partial, sweep
from trainconform.scenarios.training.on_store import FailRequests, StoreTraining
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed
from trainconform.stores import Failure, Request

_Point = Callable[[str], AbstractContextManager[None]]

_PREVIOUS, _STEP = 2, 4
# It ends with that save, so that no later one makes up for it.
_PLAN = Plan(steps=_STEP, save_every=2, keep=1)
# More attempts than the AWS SDKs are given, so that the framework sees the error.
_BURST = 3
_WRITE_FAILURES = [
    (Failure.INTERNAL_ERROR, _BURST),
    (Failure.SLOW_DOWN, 1),
    (Failure.DROPPED, 1),
    (Failure.LOST_REPLY, 1),
    (Failure.LOST_REPLY, _BURST),
]
_WORDS = {
    Failure.INTERNAL_ERROR: "gets 500",
    Failure.SLOW_DOWN: "gets 503 SlowDown",
    Failure.DROPPED: "has its connection dropped",
    Failure.LOST_REPLY: "takes effect, but its reply is lost",
    Failure.CUT_DOWNLOAD: "has its body cut short",
}
_VARYING = "some requests differ from run to run, and could not be made to fail"


@dataclass
class _Hiccup:
    """Fails one request, and then its retries, `times` in all."""

    failure: Failure
    times: int
    of_writes: bool
    skip: int
    target: str = ""

    def __call__(self, request: Request) -> Failure | None:
        if request.changes != self.of_writes:
            return None
        if self.skip:
            self.skip -= 1
            return None
        self.target = self.target or str(request)
        if str(request) != self.target or not self.times:
            return None
        self.times -= 1
        return self.failure

    def at(self, request: Request) -> str:
        return f"`{request}` {_WORDS[self.failure]}" + (
            f", up to {self.times} times" if self.times > 1 else ""
        )


@clause(
    "store.transient-errors",
    Level.CORE,
    source="Amazon S3, Error best practices",
    cost="A passing error silently costs a save, or the only checkpoint.",
    cure="Retry, and then raise. After a lost reply, look at what the store holds before you delete "
    "anything. Do not take a failed read for a damaged checkpoint.",
)
def transient_errors(trainer: StoreTraining) -> None:
    """A 500, a 503, a dropped connection or a lost reply is retried or reported. No save is lost in silence.

    Each request by which a save at a limit of 1 changes the store fails in each way, once or three times in a
    row. The run must raise unless the checkpoint is whole, and a restart must resume from it or, after an
    error, from the previous one. Then each read of a restart gets three 500s, and each download is cut short.
    The restart must raise, resume from the newest checkpoint, or warn and use the previous one.
    """
    try:
        trainer.require_resume()
        can_resume = True
    except NotRun as reason:
        note(f"left out: {reason}")
        partial("saves alone, with no restart")
        can_resume = False
    with sweep("failures") as point:
        _fail_writes(trainer, point, can_resume)
        if can_resume:
            _fail_reads(trainer, point)


def _fail_writes(trainer: StoreTraining, point: _Point, can_resume: bool) -> None:
    _, writes = trainer.writes_from(_PLAN, _STEP - 1)
    if not writes:
        raise NotRun(f"the run made no save at step {_STEP}; see snapshot.keeps-newest")
    sound: set[Hashable] = set()
    for index, request in enumerate(writes):
        for failure, times in _WRITE_FAILURES:
            hiccup = _Hiccup(failure, times, of_writes=True, skip=index)
            with point(f"a save every 2, keep 1; in the save at step {_STEP}, {hiccup.at(request)}"):
                options = RunOptions(FailRequests(_STEP - 1, trainer.store, hiccup))
                run, recording = trainer.recorded(_PLAN, options)
                if not recording.struck:
                    partial(_VARYING)
                outcome = (bool(run.end.raised), key_of(take(run.folder)))
                if outcome not in sound:
                    _expect_nothing_lost(trainer, run, can_resume)
                    sound.add(outcome)


def _expect_nothing_lost(trainer: StoreTraining, run: Run, can_resume: bool) -> None:
    if not run.end.raised and _STEP not in trainer.valid_steps(run):
        raise Violation("the run's end", "an exception", "it returned, and the snapshot is not whole")
    if can_resume:
        steps = (_PREVIOUS, _STEP) if run.end.raised else (_STEP,)
        expect_resumed(trainer.restart(run, steps=_STEP + 2), run, *steps)


def _fail_reads(trainer: StoreTraining, point: _Point) -> None:
    run = trainer.run(replace(_PLAN, keep=2))
    left, plan = take(run.folder), replace(run.plan, resume=True, steps=_STEP + 1)
    options = RunOptions(may_raise=True, record_notices=True)
    undisturbed, recording = trainer.recorded(plan, options)
    for index, request in enumerate(each for each in recording.requests if not each.changes):
        cuts = [(Failure.CUT_DOWNLOAD, 1)] if request.api == "GetObject" else []
        for failure, times in [(Failure.INTERNAL_ERROR, _BURST), *cuts]:
            hiccup = _Hiccup(failure, times, of_writes=False, skip=index)
            with point(f"snapshots of steps {_PREVIOUS} and {_STEP}; in a restart, {hiccup.at(request)}"):
                restore(left, run.folder)
                restart, recording = trainer.recorded(plan, options, hiccup)
                if not recording.struck:
                    partial(_VARYING)
                if restart.end.raised and not restart.updates:
                    continue
                if expect_resumed(restart, run, _STEP, _PREVIOUS) == _PREVIOUS:
                    warned = news(restart.end.notices, undisturbed.end.notices)
                    actual = f"nothing, though it goes back to step {_PREVIOUS}"
                    expect(warned, "what the user is told", "an error or a warning", actual)
