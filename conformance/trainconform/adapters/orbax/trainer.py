"""A user's loop around Orbax's CheckpointManager, which also saves Grain's iterator."""

import random
from operator import itemgetter
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from trainconform.adapters.orbax.loader import IN_MEMORY
from trainconform.adapters.orbax.model import Model
from trainconform.backend import Plan, Probe, Snapshot, TrainerPart


class Trainer(TrainerPart):
    has_loop = False
    supports = (
        "save_every",
        "keep",
        "resume",
        "keep_best",
        "background",
        "shuffle",
        "dropout",
        "halve_every",
    )

    def batches(self, plan: Plan) -> Any:
        samples = plan.dataset()

        def read(index: int, generator: np.random.Generator) -> Any:
            # Grain hands each sample a generator, and the suite's dataset can draw only from global ones.
            seed = int(generator.integers(2**32))
            random.seed(seed)
            np.random.seed(seed)
            return samples[index]

        order = grain.MapDataset.range(len(samples)).seed(plan.seed)
        order = order.shuffle() if plan.shuffle else order
        return iter(order.random_map(read).batch(plan.batch_size).repeat().to_iter_dataset(IN_MEMORY))

    def options(self, plan: Plan) -> Any:
        kept = [policies.LatestN(plan.keep)]
        if plan.keep_best:
            kept.append(policies.BestN(get_metric_fn=itemgetter("score"), reverse=True, n=1))
        return ocp.CheckpointManagerOptions(
            save_decision_policy=policies.FixedIntervalPolicy(plan.save_every or plan.steps + 1),
            preservation_policy=policies.AnyPreservationPolicy(kept),
            enable_async_checkpointing=plan.background,
        )

    def train(self, plan: Plan, probe: Probe) -> Any:
        model, batches = Model(plan), self.batches(plan)
        state = model.start(plan.net.weights())
        with ocp.CheckpointManager(Path(plan.directory).absolute(), options=self.options(plan)) as manager:
            if (latest := manager.latest_step()) is not None:
                data = grain.checkpoint.CheckpointRestore(batches)
                wanted = ocp.args.Composite(state=ocp.args.StandardRestore(state), data=data)
                state = manager.restore(latest, args=wanted).state
            for step in range((latest or 0) + 1, plan.steps + 1):
                ids, inputs, targets = next(batches)
                done, rate, draws = model.look(state)
                probe.update(int(done), ids, float(rate), jax.device_get(state["weights"]), draws)
                state = model.step(state, inputs, targets)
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
