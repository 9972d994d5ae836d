"""A training job, its snapshot files and the extensions that report to the probe."""

from abc import ABC
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from trainconform.adapters.paddle_like.model import build_model, read_model
from trainconform.backend import (
    Arrays,
    Hook,
    Net,
    Plan,
    Probe,
    Snapshot,
    TrainerPart,
    find_snapshots,
)


class TrainingJob:
    """A plan's model, optimizer, schedule and loader, and the forward pass of its training step."""

    def __init__(self, api: Any, plan: Plan, probe: Probe, capture: Callable[[Any], Any]) -> None:
        api.seed(plan.seed)
        self._api, self._probe, self._is_mixed = api, probe, plan.precision is not None
        self.model = build_model(api, plan.net, plan.dropout)
        self._dropout = api.nn.Sequential(self.model.dropout) if plan.dropout else None
        if plan.graph:
            self.model = capture(self.model)
            self.model(api.to_tensor(plan.example_inputs()))
            self._dropout = capture(self._dropout) if plan.dropout else None
        self.wrapped = self.model
        """The model that is called and saved. On several ranks it is the data-parallel wrapper."""
        self.schedule: Any = plan.halve_every and api.optimizer.lr.StepDecay(
            plan.learning_rate, plan.halve_every, 0.5
        )
        self.optimizer = api.optimizer.Adam(
            self.schedule or plan.learning_rate, parameters=self.model.parameters()
        )
        self.limit = (plan.epochs, "epoch") if plan.epochs else (plan.steps, "iteration")
        if plan.endless:
            self.loader: Any = (tuple(map(api.to_tensor, batch)) for batch in plan.endless_batches())
        else:
            self.loader = api.io.DataLoader(
                plan.dataset(), batch_size=plan.batch_size, shuffle=plan.shuffle, num_workers=plan.workers
            )

    def loss(self, done: int, batch: Any, **told: Any) -> Any:
        """`told` are further arguments for `Probe.update`."""
        ids, inputs, targets = batch
        draws = None if self._dropout is None else self._dropout(self._api.ones([1, 32])).numpy()
        weights = {} if self._probe.is_timed else read_model(self.model)
        self._probe.update(done, ids.numpy(), self.optimizer.get_lr(), weights, draws, **told)
        outputs = self.wrapped(inputs)
        if self._is_mixed:
            self._probe.computed(outputs.numpy())  # the last layer is a dense one, and no wrapper converts
        return self._api.nn.functional.mse_loss(outputs, targets)


class BaseTrainer(TrainerPart, ABC):
    api: Any

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory / "checkpoints", r"snapshot_iter_(\d+)\.pdz")

    def weights(self, snapshot: Snapshot) -> Arrays:
        model = build_model(self.api, Net(seed=1))
        model.set_state_dict(self.api.load(str(snapshot.path))["main_params"])
        return read_model(model)


class HookExtension:
    """Tells the probe when it fires, and under which name."""

    def __init__(self, hook: Hook, probe: Probe) -> None:
        self._hook, self._probe = hook, probe

    def __call__(self, trainer: Any) -> None:
        (name,) = (name for name in trainer.extensions if trainer.get_extension(name) is self)
        self._probe.fired(self._hook, name)


class CleanupExtension:
    """Tells the probe when its error hook and its finalizer are called."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def __call__(self, trainer: Any) -> None:
        """It has nothing to do after a step."""

    def on_error(self, trainer: Any, exc: BaseException, tb: object) -> None:
        self._probe.on_error()

    def finalize(self, trainer: Any) -> None:
        self._probe.on_finalize()


def add_hooks(trainer: Any, hooks: Sequence[Hook], cleanup: bool, probe: Probe) -> None:
    for hook in hooks:
        trigger = (hook.period, hook.unit)
        trainer.extend(HookExtension(hook, probe), name=hook.name, trigger=trigger, priority=hook.priority)
    if cleanup:
        trainer.extend(CleanupExtension(probe), name="cleanup")
