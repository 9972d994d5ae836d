"""Averaging gradients over the ranks, at the end of a backward pass.

Each rank sums its own chunk of every bucket, in rank order. A replicated parameter then gathers all chunks,
and a sharded one keeps its share, so the two get the same bits.
"""

import itertools
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from trainref.device import Array
from trainref.distributed.buckets import Bucket
from trainref.distributed.drift import DriftWatch
from trainref.distributed.environment import current_group
from trainref.distributed.group import Group
from trainref.optimizer.reading import working_dtype
from trainref.tensor import Tensor
from trainref.tensor.core import GradientSink
from trainref.tensor.grad_mode import mode

_serials = itertools.count(1)
_reducers: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()


def has_share(parameter: Tensor) -> bool:
    """Say whether its gradient is this rank's share of an average, as opposed to a whole one or none."""
    return parameter.grad is not None and parameter.grad.ndim > parameter.ndim


class Reducer(GradientSink):
    def __init__(self, group: Group, replicated: Sequence[Bucket], sharded: Sequence[Bucket] = ()) -> None:
        # All ranks wrap their models in one order, so this names a model on every rank.
        self.serial = next(_serials)
        _reducers[self.serial] = self
        self._group = group
        self._buckets = [*replicated, *sharded]
        self._sharded = set(sharded)
        self.shards = bool(sharded)
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters}
        self._drift = DriftWatch(self._bucket_of)
        self._holds = 0
        self._forward_was_held = False
        self._has_local_gradients = False
        for parameter in self._bucket_of:
            parameter.sink = self

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Inside, gradients add up on this rank alone."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def expect_backward(self) -> None:
        """The next backward pass must meet the other ranks, even if here it reaches no parameter."""
        self._forward_was_held = self._holds > 0
        if not self._holds:
            mode.expecting.add(self)

    @staticmethod
    def receive(gradients: Mapping["Reducer", Mapping[Tensor, Array]]) -> None:
        free = {}
        for reducer, own in gradients.items():
            is_held, reducer._forward_was_held = reducer._holds or reducer._forward_was_held, False
            if is_held:
                reducer._keep_local(own)
            else:
                free[reducer.serial] = own
        if not free:
            return
        # A model is averaged on all ranks if it has something new on any.
        new = [serial for serial, own in free.items() if own or _reducers[serial]._has_local_gradients]
        for serial in sorted(set().union(*current_group().meet("the end of backward()", new))):
            _reducers[serial]._average(free.get(serial, {}))

    def average(self) -> None:
        """Average the gradients as they stand."""
        self._average({})

    def before_step(self) -> None:
        if self._has_local_gradients:
            self.average()
        self._drift.before_step()

    def after_step(self, changed: Collection[Tensor]) -> None:
        self._drift.after_step(changed)

    def _keep_local(self, gradients: Mapping[Tensor, Array]) -> None:
        self._has_local_gradients = True
        for parameter, gradient in gradients.items():
            if parameter.grad is not None and has_share(parameter):
                # The share is an average already, and only this rank will bring it to the next one.
                gradient = gradient.astype(gradient.dtype, order="C", copy=False)
                share = gradient.reshape(-1)[self._bucket_of[parameter].shares[parameter].in_parameter]
                share += parameter.grad.array.reshape(-1) * self._group.size
            elif parameter.grad is not None:
                gradient += parameter.grad.array
            parameter.grad = Tensor(gradient)

    def _average(self, gradients: Mapping[Tensor, Array]) -> None:
        # A parameter that a later wrapping has taken over is that one's.
        is_used = [
            each.sink is self and (each in gradients or each.grad is not None) for each in self._bucket_of
        ]
        # A sum of half-precision gradients stays in float32, on all ranks if it is one on any.
        is_sum = any(
            each.grad is not None and (each in gradients or each.grad.dtype != each.dtype)
            for each in self._bucket_of
        )
        own = np.packbits(is_used).tobytes(), self._drift.history(), is_sum
        flags, histories, sums = zip(
            *self._group.meet(f"the averaging of model {self.serial}'s gradients", own), strict=True
        )
        self._drift.check(self._group, histories)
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
        wholes = {each: gradients[each] for each in bucket.parameters if each in gradients}
        shares = {}
        for parameter in bucket.parameters:
            if parameter.grad is None or parameter.sink is not self:
                continue
            if has_share(parameter):
                shares[parameter] = parameter.grad.array
            elif parameter in wholes:
                wholes[parameter] += parameter.grad.array
            else:
                wholes[parameter] = parameter.grad.array
        dtype = working_dtype(bucket.parameters[0])
        rows = self._group.all_to_all(bucket.rows_of(wholes, dtype))
        if shares:
            rows += bucket.chunk_of(shares, dtype)  # as each replica would have added the earlier average
        mean = self._group.sum_rows(rows)
        mean /= self._group.size
        if bucket in self._sharded:
            return bucket.shares_in(mean)
        return bucket.wholes_in(self._group.all_gather(mean))
