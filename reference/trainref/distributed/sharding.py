"""Stage-2 sharding: each rank keeps and updates one shard of the gradients and the optimizer's state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from trainref.amp import GradScaler
from trainref.arguments import check_type
from trainref.device import Array, to_host
from trainref.distributed.buckets import Bucket, make_buckets
from trainref.distributed.environment import current_group
from trainref.distributed.parallel import DataParallel
from trainref.distributed.reducer import Reducer, has_shard
from trainref.nn import ClipGradByGlobalNorm, Layer
from trainref.optimizer import Optimizer
from trainref.optimizer.sharding import Pairs, Sharding, Slots
from trainref.tensor import Tensor

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


def group_sharded_parallel(
    model: Layer, optimizer: _Optimizer, level: str, scaler: GradScaler | None = None
) -> tuple[DataParallel, _Optimizer, GradScaler | None]:
    """Return the wrapped model, the same optimizer, now sharded, and `scaler`, which needs no change.

    From then on a parameter's `grad` is this rank's shard, and all ranks must call the optimizer's `step` and
    `state_dict` together. That state is unsharded, and loads on any number of ranks.
    """
    if level != "os_g":
        raise ValueError(f"level is {level!r}; only 'os_g', stage 2, is offered")
    check_type("scaler", scaler, GradScaler | None, "an amp.GradScaler")
    check_type("model", model, Layer)
    check_type("optimizer", optimizer, Optimizer, "an Optimizer")
    if optimizer._sharding.is_sharded:
        raise ValueError("this optimizer is sharded already")
    if any(_is_sharded_elsewhere(parameter) for parameter in model.parameters()):
        raise ValueError("the model already has a sharded optimizer; use one optimizer with parameter groups")
    trained, members = set(optimizer._slots), model.parameters()
    if foreign := trained.difference(members):
        raise ValueError(f"the optimizer trains {len(foreign)} tensors that are no parameters of the model")
    for group in optimizer._groups:
        if not isinstance(group.options["grad_clip"], ClipGradByGlobalNorm | None):
            raise TypeError("a sharded optimizer clips only with nn.ClipGradByGlobalNorm")

    wrapped = model if isinstance(model, DataParallel) else DataParallel(model)
    ranks = current_group()
    if ranks.size == 1:
        optimizer._shard(Sharding(is_sharded=True))
        return wrapped, optimizer, scaler
    positions = [position for position, parameter in enumerate(members) if parameter in trained]
    if not ranks.all_equal("the sharding of an optimizer", positions):
        raise ValueError("the ranks' optimizers train different parameters")
    buckets = make_buckets((members[position] for position in positions), ranks, wrapped._bucket_bytes)
    optimizer._shard(_Stage2Sharding(buckets, wrapped._connect(buckets)))
    return wrapped, optimizer, scaler


def _is_sharded_elsewhere(parameter: Tensor) -> bool:
    return isinstance(parameter.reducer, Reducer) and parameter.reducer.is_sharded


class _Stage2Sharding(Sharding):
    def __init__(self, buckets: Sequence[Bucket], reducer: Reducer) -> None:
        super().__init__(is_sharded=True)
        self._group = current_group()
        self._buckets = buckets
        self._reducer = reducer
        self._shards = {parameter: shard for bucket in buckets for parameter, shard in bucket.shards.items()}

    def local_shard(self, parameter: Tensor, full: Array) -> Array:
        shard = self._shards[parameter]
        return full.reshape(-1)[shard.in_parameter].reshape(shard.shape)

    def local_span(self, parameter: Tensor) -> slice:
        return self._shards[parameter].in_parameter

    def before_step(self) -> None:
        if any(parameter.reducer is not self._reducer for parameter in self._shards):
            raise RuntimeError("the model was wrapped again after this optimizer was sharded")
        kinds = bytes(0 if each.grad is None else 1 if has_shard(each) else 2 for each in self._shards)
        agree = self._group.all_equal(f"the step() of sharded model {self._reducer.serial}", kinds)
        # A full gradient was set by hand.
        if 2 in kinds or not agree:
            self._reducer.average()

    def clipped(self, clip: Any, pairs: Pairs) -> Pairs:
        group = self._group
        clipped: Pairs = clip._clipped(pairs, lambda own: group.sum_rows(group.all_gather(own.reshape(1)))[0])
        return clipped

    def after_step(self, changed: Collection[Tensor]) -> None:
        for bucket in self._buckets:
            if any(parameter in changed for parameter in bucket.parameters):
                own = {each: self.local_shard(each, each.array) for each in bucket.parameters}
                rows = self._group.all_gather(bucket.chunk_of(own, bucket.parameters[0].dtype))
                for parameter, full in bucket.unflatten(rows):
                    if parameter in changed:
                        parameter.array[...] = full

    def full_slots(self, slots: Mapping[Tensor, Slots], names: Sequence[str]) -> Mapping[Tensor, Slots]:
        has_slots = [sum(name in slots[parameter] for name in names) for parameter in self._shards]
        operation = f"the optimizer's state_dict() of sharded model {self._reducer.serial}"
        if not self._group.all_equal(operation, has_slots):
            raise RuntimeError("the ranks' optimizers have loaded different states")
        full = {parameter: dict(own) for parameter, own in slots.items()}
        for bucket in self._buckets:
            for name in names:
                own = {each: slots[each][name].array for each in bucket.parameters if name in slots[each]}
                if not own:
                    continue
                rows = self._group.all_gather(bucket.chunk_of(own, next(iter(own.values())).dtype))
                # On the host, since a GPU may have room for no more than its shard.
                for parameter, moment in bucket.unflatten(to_host(rows)):
                    if parameter in own:
                        full[parameter][name] = Tensor(moment)
        return full
