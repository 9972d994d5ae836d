"""The torch adapter, changed in ways that show what its passes rest on."""

from dataclasses import replace

from torch.distributed import checkpoint

from trainconform.adapters.torch import TorchBackend
from trainconform.adapters.torch.parallel import Parallel
from trainconform.backend.part import AdapterError
from trainconform.pytorch import named_tensors


def with_parallel(part):
    class Backend(TorchBackend):
        def parallel(self):
            return part(self.device)

    return Backend


@with_parallel
class ChecksShards(Parallel):
    def step(self, replica):
        if replica.plan.sharded:
            weight = replica.layers.dense0.weight
            gradient = weight.grad
        super().step(replica)
        if replica.plan.sharded:
            moments = [each for name, each in replica.optimizer.state[weight].items() if name != "step"]
            if any(each.to_local().numel() >= weight.numel() for each in [gradient, *moments]):
                raise AdapterError("a rank holds a whole gradient or moment")


@with_parallel
class LoadsNoMoments(Parallel):
    def load(self, replica, folder):
        checkpoint.load({"model": replica.model.state_dict()}, checkpoint_id=folder)


@with_parallel
class NeverReduces(Parallel):
    def backward(self, replica, batches):
        if replica.plan.alone or replica.plan.sharded:
            return super().backward(replica, batches)
        with replica.model.no_sync():
            return super().backward(replica, batches)


@with_parallel
class ShardsUnused(Parallel):
    """No clause asks for both at once."""

    def build(self, plan):
        return super().build(replace(plan, sharded=plan.sharded or (plan.unused and not plan.alone)))

    def gradients(self, replica):
        if not replica.plan.sharded:
            return super().gradients(replica)
        return {
            name: each.grad.full_tensor().numpy().T for name, each in named_tensors(replica.layers).items()
        }
