"""Averages gradients over the ranks at the end of a backward pass.

Each rank sums its own chunk of every bucket, in rank order. A replicated parameter then gathers all chunks
and a sharded one keeps its shard, so both get the same bits.
"""

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainref.device import Array
from trainref.distributed.buckets import Bucket
from trainref.distributed.environment import current_group
from trainref.distributed.group import ProcessGroup
from trainref.distributed.replica_check import ReplicaCheck
from trainref.optimizer.state_reader import working_dtype
from trainref.tensor import Tensor
from trainref.tensor.core import GradientReducer
from trainref.tensor.grad_mode import mode

_serials = itertools.count(1)
_reducers: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()


def has_shard(parameter: Tensor) -> bool:
    """Whether its gradient is this rank's shard of an average, and not a full gradient or None."""
    return parameter.grad is not None and parameter.grad.ndim > parameter.ndim


class Reducer(GradientReducer):
    def __init__(
        self, group: ProcessGroup, replicated: Sequence[Bucket], sharded: Sequence[Bucket] = ()
    ) -> None:
        # All ranks wrap their models in one order, so this names a model on every rank.
        self.serial = next(_serials)
        _reducers[self.serial] = self
        self._group = group
        self._buckets = [*replicated, *sharded]
        self._sharded = set(sharded)
        self.is_sharded = bool(sharded)
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters}
        self._replicas = ReplicaCheck(self._bucket_of)
        self._no_sync_depth = 0
        self._forward_was_no_sync = False
        self._has_local_gradients = False
        for parameter in self._bucket_of:
            parameter.reducer = self

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """During the block, gradients accumulate on this rank without being averaged."""
        self._no_sync_depth += 1
        try:
            yield
        finally:
            self._no_sync_depth -= 1

    def expect_backward(self) -> None:
        """Make the next backward pass communicate, even if it reaches no parameter on this rank."""
        self._forward_was_no_sync = self._no_sync_depth > 0
        if not self._no_sync_depth:
            mode.expected_reducers.add(self)

    @staticmethod
    def receive(gradients: Mapping["Reducer", Mapping[Tensor, Array]]) -> None:
        free = {}
        for reducer, own in gradients.items():
            if reducer._no_sync_depth or reducer._forward_was_no_sync:
                reducer._keep_local(own)
            else:
                free[reducer.serial] = own
            reducer._forward_was_no_sync = False
        if not free:
            return
        # A model is averaged on all ranks if it has something new on any.
        new = [serial for serial, own in free.items() if own or _reducers[serial]._has_local_gradients]
        for serial in sorted(set().union(*current_group().all_gather_object("the end of backward()", new))):
            _reducers[serial]._average(free.get(serial, {}))

    def average(self) -> None:
        """Average the gradients as they stand."""
        self._average({})

    def before_step(self) -> None:
        if self._has_local_gradients:
            self.average()
        self._replicas.before_step()

    def after_step(self, changed: Collection[Tensor]) -> None:
        self._replicas.after_step(changed)

    def all_gather(self, operation: str, value: Any) -> list[Any]:
        return self._group.all_gather_object(operation, value)

    def _keep_local(self, gradients: Mapping[Tensor, Array]) -> None:
        self._has_local_gradients = True
        for parameter, gradient in gradients.items():
            if parameter.grad is not None and has_shard(parameter):
                # The shard is an average already, and only this rank adds it to the next one.
                gradient = gradient.astype(gradient.dtype, order="C", copy=False)
                shard = gradient.reshape(-1)[self._bucket_of[parameter].shards[parameter].in_parameter]
                shard += parameter.grad.array.reshape(-1) * self._group.size
            elif parameter.grad is not None:
                gradient += parameter.grad.array
            parameter.grad = Tensor(gradient)

    def _average(self, gradients: Mapping[Tensor, Array]) -> None:
        # Skip the parameters that a later DataParallel has taken over.
        is_used = [
            each.reducer is self and (each in gradients or each.grad is not None) for each in self._bucket_of
        ]
        # Summed or unscaled half-precision gradients stay in float32, on all ranks if they are on any.
        is_sum = any(
            each.grad is not None and (each in gradients or each.grad.dtype != each.dtype)
            for each in self._bucket_of
        ) or any(gradient.dtype != each.dtype for each, gradient in gradients.items())
        own = np.packbits(is_used).tobytes(), self._replicas.history(), is_sum
        flags, histories, sums = zip(
            *self._group.all_gather_object(f"the averaging of model {self.serial}'s gradients", own),
            strict=True,
        )
        self._replicas.check(self._group, histories)
        anywhere = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(each, np.uint8) for each in flags]))
        used = {parameter for parameter, flag in zip(self._bucket_of, anywhere, strict=False) if flag}
        for bucket in self._buckets:
            if not used.isdisjoint(bucket.parameters):
                for parameter, mean in self._means(bucket, gradients):
                    if parameter in used:
                        dtype = mean.dtype if any(sums) else parameter.dtype
                        parameter.grad = Tensor(mean.astype(dtype, copy=False))
        self._has_local_gradients = False

    def _means(self, bucket: Bucket, gradients: Mapping[Tensor, Array]) -> Iterator[tuple[Tensor, Array]]:
        full = {each: gradients[each] for each in bucket.parameters if each in gradients}
        shards = {}
        for parameter in bucket.parameters:
            if parameter.grad is None or parameter.reducer is not self:
                continue
            if has_shard(parameter):
                shards[parameter] = parameter.grad.array
            elif parameter in full:
                full[parameter] += parameter.grad.array
            else:
                full[parameter] = parameter.grad.array
        dtype = working_dtype(bucket.parameters[0])
        rows = self._group.all_to_all(bucket.rows_of(full, dtype))
        if shards:
            rows += bucket.chunk_of(shards, dtype)  # as each replica would have added the earlier average
        mean = self._group.sum_rows(rows)
        mean /= self._group.size
        if bucket in self._sharded:
            return bucket.shards_in(mean)
        return bucket.unflatten(self._group.all_gather(mean))
