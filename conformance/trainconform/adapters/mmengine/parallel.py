"""MMEngine's wrappers for the model and the optimizer on gloo, and its Runner on each rank."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine.model import MMDistributedDataParallel
from mmengine.optim import OptimWrapper

from trainconform.adapters.common import RANK_TRAINER_SUPPORTS
from trainconform.adapters.mmengine.trainer import Trainer
from trainconform.adapters.torch.parallel import DataParallel, Replica
from trainconform.backend import Batch, ReplicaPlan, Unsupported
from trainconform.pytorch import Job, to_tensor


class RankTrainer(Trainer):
    supports = RANK_TRAINER_SUPPORTS

    def settings(self, job: Job) -> dict[str, Any]:
        settings = super().settings(job)
        # The Runner's own wrapping passes device_ids, which a CPU refuses.
        return settings | {"model": MMDistributedDataParallel(settings["model"]), "launcher": "pytorch"}


class Parallel(DataParallel):
    def set_timeout(self, seconds: int) -> None:
        raise Unsupported(
            "MMEngine sets a timeout in init_dist, which needs a GPU, and the adapter runs on the CPU alone",
            lacking_in="adapter",
        )

    def wrap(self, model: Any, plan: ReplicaPlan) -> Any:
        return MMDistributedDataParallel(model, find_unused_parameters=plan.unused)

    def build(self, plan: ReplicaPlan) -> Replica:
        replica = super().build(plan)
        clipping = None if plan.clip_norm is None else {"max_norm": plan.clip_norm}
        return replace(replica, optimizer=OptimWrapper(replica.optimizer, plan.accumulate, clipping))

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        """This and `step` are the two halves of `update_params`, as the docs split it."""
        wrapper = replica.optimizer
        for batch in batches:
            with wrapper.optim_context(replica.model):
                outputs = replica.model(to_tensor(batch.inputs), batch.bypass)
                loss = Job.criterion(outputs, to_tensor(batch.targets))
            wrapper.backward(wrapper.scale_loss(loss))

    def step(self, replica: Replica) -> None:
        replica.optimizer.step()
        replica.optimizer.zero_grad()

    def trainer(self) -> RankTrainer:
        return RankTrainer()
