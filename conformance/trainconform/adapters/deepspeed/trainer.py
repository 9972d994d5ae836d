"""The loop of DeepSpeed's Getting Started, with `save_checkpoint` and `load_checkpoint`."""

from collections.abc import Collection
from pathlib import Path

from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from trainconform.adapters.deepspeed.engine import initialize, join_alone
from trainconform.adapters.torch_loop import fire_hooks, steps_from
from trainconform.backend import Arrays, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import Job, read_weights


class Trainer(TrainerPart):
    """One rank's part of a job."""

    has_loop = False
    keeps_all = True
    supports: Collection[str] = ("save_every", "resume", "hooks", "shuffle", "dropout", "halve_every")

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job = Job(plan, probe)
        engine = initialize(
            job.model, job.optimizer, job.scheduler, train_micro_batch_size_per_gpu=plan.batch_size
        )
        if plan.resume:
            engine.load_checkpoint(plan.directory)
        for batch in steps_from(engine.global_steps, job):
            engine.backward(job.loss(engine.global_steps, batch, engine))
            engine.step()
            fire_hooks(engine.global_steps, job)
            if plan.save_every and engine.global_steps % plan.save_every == 0:
                engine.save_checkpoint(plan.directory)
        return job.weights()

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory, r"global_step(\d+)")

    def weights(self, snapshot: Snapshot) -> Arrays:
        """From the ranks' shards. `load_checkpoint` would need as many ranks as saved them."""
        folder, tag = str(snapshot.path.parent), snapshot.path.name
        return read_weights(get_fp32_state_dict_from_zero_checkpoint(folder, tag))


class OneRankTrainer(Trainer):
    def train(self, plan: Plan, probe: Probe) -> Arrays:
        join_alone()
        return super().train(plan, probe)
