"""The suite's side of training runs: starts them, each after its control, and reads their snapshots."""

import pickle
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trainconform.backend import Arrays, Net, NotRun, Plan, Snapshot, TrainerPart, Unsupported
from trainconform.backend.part import lacks
from trainconform.harness.client import ForkServerClient
from trainconform.harness.expect import (
    brief,
    checked_arrays,
    checked_count,
    require,
    same_bits,
)
from trainconform.harness.remote import Remote, value_of
from trainconform.harness.verdict import Violation, as_control, under_test
from trainconform.scenarios.training import probe
from trainconform.scenarios.training.probe import End, Script
from trainconform.scenarios.training.runs import Run, expect_resumed, expect_weights_of_step
from trainconform.scenarios.training.step_faults import Struck

T = TypeVar("T")

_PLAIN = Plan(steps=3)
_UNDISTURBED = Script()
# A framework that is slow to start gets this many times its control's time, on top of the patience.
_SLOWDOWN_ALLOWED = 10


class Training(Remote[TrainerPart]):
    """What a trainer's clause takes."""

    def __init__(self, client: ForkServerClient, folder: Path) -> None:
        super().__init__(client, TrainerPart, folder)  # type: ignore[type-abstract]

    def new_directory(self) -> str:
        """A path for a run's folder, which does not exist yet and has no neighbours."""
        return str(Path(tempfile.mkdtemp(prefix="", dir=self.folder), "run"))

    def lacks(self, plan: Plan) -> str:
        # Each child starts the device anew, which takes a GPU a second.
        return self.shared(("lacks", replace(plan, directory="")), lambda: self.call(lacks, plan))

    def run(self, plan: Plan, script: Script = _UNDISTURBED, operation: str = "the run") -> Run:
        """Start the job as an operation under test; in a new folder, if the plan names none."""
        return self._start(plan, script, operation, self.control(plan))

    def run_to_limit(self, plan: Plan) -> Run:
        """Like `run`, but its control need not have stopped where it should."""
        return self._start(plan, _UNDISTURBED, "the run", self.shared("plain", self._run_plain))

    def restart(self, earlier: Run, script: Script = _UNDISTURBED, **changes: Any) -> Run:
        return self.run(replace(earlier.plan, resume=True, **changes), script, "the restart")

    def snapshots(self, run: Run) -> list[Snapshot]:
        """Those now in the run's folder, oldest first."""
        return self.call(list_snapshots, self.folder / run.plan.directory)

    def steps_left(self, run: Run) -> list[int]:
        return sorted({snapshot.step for snapshot in self.snapshots(run)})

    def weights(self, snapshot: Snapshot) -> Arrays:
        """What the framework loads from it, as an operation under test."""
        control = self.shared("weights", self._read_a_plain_snapshot)
        operation = f"loading the snapshot of step {snapshot.step}"
        return self.call(read_weights, snapshot, operation, _SLOWDOWN_ALLOWED * control.seconds)

    def expect_holds_its_step(self, run: Run, snapshot: Snapshot) -> None:
        """The snapshot has the weights that the run had at its step."""
        subject = f"the snapshot of step {snapshot.step}"
        if run.weights_at(snapshot.step) is None:
            raise Violation(subject, "a step that the run reached", "the run never was at that step")
        expect_weights_of_step(self.weights(snapshot), run, snapshot.step, f"weights in {subject}")

    def whole_steps(self, run: Run) -> list[int]:
        """The steps whose snapshots load, with the weights that the run had there."""
        whole = []
        for snapshot in self.snapshots(run):
            with suppress(Violation):
                self.expect_holds_its_step(run, snapshot)
                whole.append(snapshot.step)
        return whole

    def control(self, plan: Plan) -> Run:
        """A short, undisturbed run with the plan's features. It must work before the plan is judged."""
        self.shared("plain", self._run_plain)
        # With a generous limit, so that a flaw in "no limit" is not taken for the adapter's.
        limited = plan.keep is not None or (plan.save_every and not self.lacks(replace(plan, keep=5)))
        short = replace(
            plan,
            directory="",
            steps=_PLAIN.steps,
            epochs=None,
            endless=False,
            resume=False,
            bad_target=None,
            save_every=None if plan.save_every is None else 2,
            keep=5 if limited else None,
        )
        return self.shared(short, lambda: self._run_control(short))

    def require_rotation(self) -> None:
        """For clauses on the limit itself. The others give one only because most frameworks need it."""
        if self.shared("one slot", lambda: self.call(has_one_slot)):
            raise Unsupported("the framework keeps one snapshot, and has no limit to set")

    def require_loop(self) -> None:
        """For clauses on what the loop does: it counts, stops, calls hooks and acts on a signal."""
        if not self.shared("loop", lambda: self.call(has_loop)):
            raise Unsupported("the framework leaves the loop to its user")

    def require_resume(self, graph: bool = False) -> None:
        """No disturbance is blamed for a restart that fails without it."""

        def resume() -> Run:
            first = self.run(Plan(steps=4, save_every=2, keep=5, graph=graph))
            second = self.restart(first, steps=6)
            expect_resumed(second, first, 4)
            return second

        with as_control("an undisturbed restart fails", see="snapshot.holds-its-step"):
            self.shared(("resume", graph), resume)

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """What `make` gave for this key in an earlier clause, if it has worked. Its files are gone by now."""
        if key not in self.client.controls:
            self.client.controls[key] = make()
        made: T = self.client.controls[key]
        return made

    def _run_plain(self) -> Run:
        run = self._start(_PLAIN)
        counts = [update.done for update in run.updates]
        require(counts, "train() never called probe.update")
        require(
            counts == list(range(len(counts))),
            f"probe.update's `done` must count 0, 1, 2, ... in a fresh run; found {brief(counts)}",
        )
        first = run.updates[0].weights
        require(same_bits(first, _PLAIN.net.weights()), "the first update must see plan.net.weights()")
        last = run.end.weights or run.updates[-1].weights
        require(not same_bits(first, last), "the weights that the adapter reports never change")
        return run

    def _run_control(self, plan: Plan) -> Run:
        run = self._start(plan)
        if len({update.done for update in run.updates}) != plan.steps:
            raise NotRun("an uninterrupted run does not stop at its limit; see trainer.stops-at-limit")
        if plan.save_every is not None:
            require(self.snapshots(run), "snapshots() lists nothing after an uninterrupted run that saves")
        return run

    def _read_a_plain_snapshot(self) -> Run:
        run = self._run_control(replace(_PLAIN, save_every=2, keep=5))
        self.call(read_weights, self.snapshots(run)[0], "", 0.0)
        return run

    def _start(
        self, plan: Plan, script: Script = _UNDISTURBED, operation: str = "", control: Run | None = None
    ) -> Run:
        extra_seconds = _SLOWDOWN_ALLOWED * control.seconds if control else 0.0
        plan = replace(plan, directory=plan.directory or self.new_directory())
        began = time.monotonic()
        ending = self.watch(probe.train, plan, script, operation, extra_seconds)
        events = [pickle.loads(event) for event in ending.events]
        fault = script.fault
        struck = any(isinstance(event, Struck) for event in events)
        killed = fault and struck and ending.reply is None and -ending.exit_code in fault.fatal
        end = End(killed=True) if killed else value_of(ending)
        if fault and fault.certain:
            cause = f"; the run raised {end.raised}" if end.raised else ""
            require(struck, f"the fault never fired: {type(fault).__name__} after {fault.at} updates{cause}")
        return Run(plan, events, end, time.monotonic() - began)


def has_loop(part: TrainerPart) -> bool:
    return part.has_loop


def has_one_slot(part: TrainerPart) -> bool:
    return part.one_slot


def list_snapshots(part: TrainerPart, directory: Path) -> list[Snapshot]:
    found = part.snapshots(directory)
    require(
        isinstance(found, Sequence) and all(isinstance(each, Snapshot) for each in found),
        f"snapshots() must return a list of Snapshot; found {brief(found)}",
    )
    snapshots = [Snapshot(checked_count(each.step, "Snapshot.step"), Path(each.path)) for each in found]
    for snapshot in snapshots:
        require(snapshot.path.exists(), f"snapshots() lists {snapshot.path}, which does not exist")
    return sorted(snapshots, key=lambda snapshot: (snapshot.step, snapshot.path))


def read_weights(part: TrainerPart, snapshot: Snapshot, operation: str, extra_seconds: float) -> Arrays:
    with under_test(operation, extra_seconds):
        weights = part.weights(snapshot)
    return checked_arrays(weights, list(Net().weights()), "what weights() returns")
