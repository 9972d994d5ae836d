"""A user's loop around Orbax's CheckpointManager, which also saves Grain's iterator."""

from operator import itemgetter
from pathlib import Path
from typing import Any

import grain
import jax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from trainconform.adapters.orbax.model import Model
from trainconform.backend import Plan, Probe, Snapshot, TrainerPart

_IN_MEMORY = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


class Trainer(TrainerPart):
    has_loop = False
    supports = (
        *("save_every", "keep", "resume", "keep_best", "background"),
        *("shuffle", "dropout", "halve_every", "average"),
    )

    def __init__(self, best_fn: bool = False) -> None:
        self._best_fn = best_fn

    def batches(self, plan: Plan) -> Any:
        samples = grain.MapDataset.source(plan.dataset()).seed(plan.seed)
        samples = samples.shuffle() if plan.shuffle else samples
        return iter(samples.batch(plan.batch_size).repeat().to_iter_dataset(_IN_MEMORY))

    def options(self, plan: Plan) -> Any:
        kept = [policies.LatestN(plan.keep)]
        if plan.keep_best:
            kept.append(policies.BestN(get_metric_fn=itemgetter("score"), reverse=True, n=1))
        return ocp.CheckpointManagerOptions(
            save_decision_policy=policies.FixedIntervalPolicy(plan.save_every or plan.steps + 1),
            preservation_policy=policies.AnyPreservationPolicy(kept),
            enable_async_checkpointing=plan.background,
            best_fn=itemgetter("score") if self._best_fn and plan.keep_best else None,
        )

    def train(self, plan: Plan, probe: Probe) -> Any:
        model, batches = Model(plan, probe.is_timed), self.batches(plan)
        state = model.start(plan.net.weights())
        with ocp.CheckpointManager(Path(plan.directory).absolute(), options=self.options(plan)) as manager:
            if (latest := manager.latest_step()) is not None:
                data = grain.checkpoint.CheckpointRestore(batches)
                wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=data)
                state = manager.restore(latest, args=wanted).state
            for step in range((latest or 0) + 1, plan.steps + 1):
                ids, inputs, targets = next(batches)
                if probe.is_timed:
                    probe.update(step - 1, ids, plan.learning_rate, {})
                else:
                    done, rate, draws = model.observe(state)
                    weights = jax.device_get(state["weights"])
                    probe.update(int(done), ids, float(rate), weights, draws, average=model.average(state))
                state = model.step(state, inputs, targets)
                if probe.is_timed and plan.save_every:
                    jax.block_until_ready(state)
                    probe.stepped()
                data = grain.checkpoint.CheckpointSave(batches)
                saved = ocp.args.Composite(state=ocp.args.StandardSave(state), data=data)
                manager.save(step, args=saved, metrics={"score": probe.score} if plan.keep_best else None)
        return jax.device_get(state["weights"])

    def snapshots(self, directory: Path) -> list[Snapshot]:
        found = ocp.step.standard_name_format().find_all(directory) if directory.exists() else []
        return [Snapshot(each.step, Path(each.path)) for each in found]

    def weights(self, snapshot: Snapshot) -> Any:
        restored = ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(snapshot.path / "state")
        return jax.device_get(restored["weights"])
