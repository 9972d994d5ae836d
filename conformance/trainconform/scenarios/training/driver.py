"""The suite's side of training runs: starts each one after its control, and reads its snapshots."""

import pickle
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from trainconform.backend import Arrays, Hook, Net, NotRun, Plan, Snapshot, TrainerPart, Unsupported
from trainconform.backend.part import lacks
from trainconform.harness.client import ForkServerClient
from trainconform.harness.expect import brief, checked_arrays, checked_count, require, same_bits
from trainconform.harness.remote import Remote, value_of
from trainconform.harness.supervisor import Ending
from trainconform.harness.verdict import Violation, as_control, note, under_test
from trainconform.scenarios.training import probe
from trainconform.scenarios.training.probe import HookCall, RunEnd, RunOptions
from trainconform.scenarios.training.runs import Run, expect_resumed, expect_weights_of_step
from trainconform.scenarios.training.step_faults import FaultReport
from trainconform.stores import Store

T = TypeVar("T")

THREE_EPOCHS = Plan(steps=12, samples=14, save_every=1, keep=2)
"""Each epoch's last batch is short."""
WHOLE_BATCHES = replace(THREE_EPOCHS, samples=16)
"""An epoch is 4 steps, whatever the loader would do with a short last batch."""
_PLAIN = Plan(steps=3)
_EPOCH_HOOK = Plan(steps=3, samples=4, hooks=(Hook("every epoch", 1, "epoch"),))
_NO_FAULTS = RunOptions()
# A run may take this many times as long as its control, on top of the hang timeout.
_SLOWDOWN_ALLOWED = 10


class Training(Remote[TrainerPart]):
    """The argument of a clause that runs a trainer."""

    store: Store | None = None
    """Where the job saves, if not on the disk."""

    def __init__(self, client: ForkServerClient, folder: Path) -> None:
        super().__init__(client, TrainerPart, folder)  # type: ignore[type-abstract]

    def new_directory(self) -> str:
        """A path for a run's folder. It does not exist yet, and its parent is empty."""
        return str(Path(tempfile.mkdtemp(prefix="", dir=self.folder), "run"))

    def lacks(self, plan: Plan) -> str:
        # Cached, because each child starts the device again, which takes a second on a GPU.
        return self.shared(("lacks", replace(plan, directory="")), lambda: self.call(lacks, plan))

    def with_supported(self, plan: Plan, **features: Any) -> Plan:
        """Adds the features that the adapter supports to the plan, and notes the rest."""
        self.control(plan)
        for name, value in features.items():
            if reason := self.lacks(replace(plan, **{name: value})):
                note(f"left out: {reason}")
            else:
                plan = replace(plan, **{name: value})
        return plan

    def run(self, plan: Plan, options: RunOptions = _NO_FAULTS, operation: str = "the run") -> Run:
        """Runs the job as the operation under test, in a new folder unless the plan names one."""
        return self._start(plan, options, operation, self.control(plan))

    def run_without_control(self, plan: Plan, options: RunOptions = _NO_FAULTS) -> Run:
        """Like `run`, for a clause that judges what the control would require. Only a plain run must work."""
        return self._start(plan, options, "the run", self.shared("plain", self._run_plain))

    def restart(self, earlier: Run, options: RunOptions = _NO_FAULTS, **changes: Any) -> Run:
        return self.run(replace(earlier.plan, resume=True, **changes), options, "the restart")

    def snapshots(self, run: Run) -> list[Snapshot]:
        """The snapshots in the run's folder, oldest first."""
        return self.call(list_snapshots, self.folder / run.plan.directory)

    def steps_left(self, run: Run) -> list[int]:
        return sorted({snapshot.step for snapshot in self.snapshots(run)})

    def weights(self, snapshot: Snapshot) -> Arrays:
        """Loads the snapshot's weights through the framework, as the operation under test."""
        control = self.shared("weights", self._read_a_plain_snapshot)
        operation = f"loading the snapshot of step {snapshot.step}"
        return self.call(read_weights, snapshot, operation, _SLOWDOWN_ALLOWED * control.seconds)

    def expect_holds_its_step(self, run: Run, snapshot: Snapshot) -> None:
        """The snapshot has the weights that the run had at its step."""
        subject = f"the snapshot of step {snapshot.step}"
        if run.weights_at(snapshot.step) is None:
            raise Violation(subject, "a step that the run reached", "the run never was at that step")
        expect_weights_of_step(self.weights(snapshot), run, snapshot.step, f"weights in {subject}")

    def valid_steps(self, run: Run) -> list[int]:
        """The steps whose snapshots load, with the weights that the run had there."""
        whole = []
        for snapshot in self.snapshots(run):
            with suppress(Violation):
                self.expect_holds_its_step(run, snapshot)
                whole.append(snapshot.step)
        return whole

    def control(self, plan: Plan) -> Run:
        """A short run with the plan's features and no faults. It must work before the plan is judged."""
        self.shared("plain", self._run_plain)
        # Use a generous limit, so that a bug in "no limit" is not blamed on the adapter.
        limited = plan.keep is not None or (plan.save_every and not self.lacks(replace(plan, keep=5)))
        short = replace(
            plan,
            directory="",
            steps=_PLAIN.steps,
            epochs=None,
            endless=False,
            resume=False,
            bad_target=None,
            outliers=(),
            save_every=None if plan.save_every is None else 2,
            keep=5 if limited else None,
        )
        return self.shared(short, lambda: self._run_control(short))

    def with_aligned_epochs(self, plan: Plan) -> Plan:
        """The plan, with whole batches if the loader carries over, pads or drops an epoch's last rows."""

        def batch_sizes() -> list[int]:
            return [len(each.ids) for each in self.run_without_control(Plan(steps=3, samples=6)).updates]

        if self.shared("batch sizes", batch_sizes)[:3] == [4, 2, 4]:
            return plan
        note("an epoch does not end with a short batch, so the dataset has whole batches")
        return replace(plan, samples=plan.batches_per_epoch * plan.batch_size)

    def with_hooks(self, plan: Plan, hooks: tuple[Hook, ...]) -> Plan:
        """Adds the hooks to the plan. Those that count epochs are left out if the loop has none."""
        by_steps = replace(plan, hooks=tuple(hook for hook in hooks if hook.unit == "iteration"))
        self.control(by_steps)
        if self.shared("epoch hooks", self._has_epoch_hooks):
            return replace(plan, hooks=hooks)
        note("the loop has no epochs, so only hooks that count iterations are tried")
        return by_steps

    def has_epochs(self) -> bool:
        """Whether a limit in epochs runs the same loop as one in steps, as far as its hooks show."""
        if self.lacks(Plan(epochs=1)):
            return False
        return bool(self.lacks(_EPOCH_HOOK)) or self.shared("epoch hooks", self._has_epoch_hooks)

    def _has_epoch_hooks(self) -> bool:
        try:
            run = self._start(_EPOCH_HOOK)
        except Unsupported:
            return False
        return bool(run.all(HookCall)) or not self.lacks(Plan(epochs=1))

    def require_rotation(self) -> None:
        """For clauses that test the limit. The others set one only because most frameworks need it."""
        if self.shared("one slot", lambda: self.call(attrgetter("one_slot"))):
            raise _no_limit("one snapshot")
        self.require_deletion()

    def require_deletion(self) -> None:
        """For clauses that test how an old snapshot gives way to a new one."""
        if self.shared("keeps all", lambda: self.call(attrgetter("keeps_all"))):
            raise _no_limit("every snapshot")

    def require_loop(self) -> None:
        """For clauses that test the training loop: its counters, limits, hooks and signal handling."""
        if not self.shared("loop", lambda: self.call(attrgetter("has_loop"))):
            raise Unsupported("the framework leaves the loop to its user", lacking_in="framework")

    def require_resume(self, graph: bool = False) -> None:
        """Makes the clause `not-run` if a restart fails even without a fault."""

        def resume() -> Run:
            first = self.run(Plan(steps=4, save_every=2, keep=5, graph=graph))
            second = self.restart(first, steps=6)
            expect_resumed(second, first, 4)
            return second

        with as_control("a restart fails even without a fault", see="snapshot.holds-its-step"):
            self.shared(("resume", graph), resume)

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
        self, plan: Plan, options: RunOptions = _NO_FAULTS, operation: str = "", control: Run | None = None
    ) -> Run:
        extra_seconds = _SLOWDOWN_ALLOWED * control.seconds if control else 0.0
        plan = replace(plan, directory=plan.directory or self.new_directory())
        began = time.monotonic()
        ending = self._train(plan, options, operation, extra_seconds)
        events = [pickle.loads(event) for event in ending.events]
        fault = options.fault
        fired = any(isinstance(event, FaultReport) for event in events)
        killed = fault and fired and ending.reply is None and -ending.exit_code in fault.fatal_signals
        end = RunEnd(killed=True) if killed else value_of(ending)
        if fault and fault.must_fire:
            cause = f"; the run raised {end.raised}" if end.raised else ""
            require(fired, f"the fault never fired: {type(fault).__name__} after {fault.at} updates{cause}")
        return Run(plan, events, end, time.monotonic() - began)

    def _train(self, plan: Plan, options: RunOptions, operation: str, extra_seconds: float) -> Ending:
        return self.watch(probe.train, plan, options, operation, extra_seconds)


def _no_limit(kept: str) -> Unsupported:
    message = f"the framework keeps {kept}, and has no limit to set"
    return Unsupported(message, lacking_in="framework", feature="trainer.keep")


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
