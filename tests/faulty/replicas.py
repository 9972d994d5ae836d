"""Faults of data parallelism and of sharding. None shows in one process."""

import threading

import numpy as np

from faulty.registry import fails
from plain.parallel import PlainParallel
from trainconform.backend import Group


@fails("parallel.ranks-start-equal", "rank 1's weights, against rank 0's")
class NoBroadcast(PlainParallel):
    def broadcast(self, replica):
        pass


@fails("parallel.ranks-start-equal", "3 ranks, each with other first weights rank 2's weights")
class BroadcastsToOneRank(PlainParallel):
    def broadcast(self, replica):
        first = replica.peers.exchange(replica.values)[0]
        if replica.peers.rank == 1:
            replica.values = first


@fails("parallel.equals-one-process", "is 2 times the expected value")
class SumsGradients(PlainParallel):
    def average(self, replica, gradients):
        return sum(gradients)


@fails("parallel.equals-one-process", "3 ranks, SGD rank 0, step 1, gradients")
class AveragesPairwise(PlainParallel):
    def average(self, replica, gradients):
        while len(gradients) > 1:
            gradients = [*gradients[2:], (gradients[0] + gradients[1]) / 2]
        return gradients[0]


@fails("parallel.equals-one-process", "2 ranks, SGD rank 0, step 1, gradients")
class ReducesInHalfPrecision(PlainParallel):
    def average(self, replica, gradients):
        if replica.peers.size > 1:
            gradients = [gradient.astype(np.float16).astype(np.float32) for gradient in gradients]
        return super().average(replica, gradients)


@fails("parallel.equals-one-process", "clipped by the global norm rank 0, step 1, weights")
class ClipsByOwnBatch(PlainParallel):
    def norm(self, replica, mine):
        return sum(float(np.sum(gradient**2)) for gradient in replica.local.values()) ** 0.5


@fails("parallel.equals-one-process", "3 batches to an update rank 0, step 1, gradients")
class ReducesLastBatchOnly(PlainParallel):
    def accumulate(self, replica, gradients):
        return gradients[-1] / len(gradients) if replica.peers.size > 1 else sum(gradients) / len(gradients)


@fails("parallel.unused-parameters", "rank 0, step 2, gradients")
class AveragesOverUsers(PlainParallel):
    def average(self, replica, gradients):
        return sum(gradients) / len(gradients)


@fails("parallel.unused-parameters", "it hung")
class WaitsForUnusedGradient(PlainParallel):
    def reduce(self, replica):
        if len(replica.local) < len(replica.values) and replica.peers.size > 1:
            threading.Event().wait()
        return super().reduce(replica)


@fails("parallel.unused-parameters", "rank 0, step 2, gradients")
class SendsStaleGradient(PlainParallel):
    def reduce(self, replica):
        if replica.peers.size > 1:
            replica.local = replica.bucket = getattr(replica, "bucket", {}) | replica.local
        return super().reduce(replica)


@fails("parallel.sharded-equals-replicated", "sharded, SGD, clipped by the global norm rank 0, step 1")
class ClipsByOwnShard(PlainParallel):
    def norm(self, replica, mine):
        return sum(float(np.sum(gradient**2)) for gradient in mine.values()) ** 0.5


@fails("parallel.sharded-equals-replicated", "sharded, SGD with two parameter groups rank 0, step 1")
class ShardsIgnoreGroups(PlainParallel):
    def group(self, replica, name):
        return Group((name,)) if replica.plan.sharded else super().group(replica, name)


@fails("parallel.sharded-equals-replicated", "sharded, SGD, 3 batches to an update rank 0, step 1")
class ShardsDropABatch(PlainParallel):
    def accumulate(self, replica, gradients):
        return sum(gradients[-2:] if replica.plan.sharded else gradients) / len(gradients)


@fails("parallel.sharded-equals-replicated", "2 ranks, sharded, SGD rank 0, step 1, weights")
class ShardsSumGradients(PlainParallel):
    def average(self, replica, gradients):
        return sum(gradients) if replica.plan.sharded else super().average(replica, gradients)


@fails("parallel.sharded-equals-replicated", "2 ranks, sharded, SGD rank 0, step 1, weights")
class ShardsDropTheRemainder(PlainParallel):
    def gather(self, replica, updated):
        whole = super().gather(replica, updated)
        for name, flat in whole.items():
            even = flat.size - flat.size % replica.peers.size
            flat[even:] = replica.values[name].ravel()[even:]
        return whole


@fails("parallel.sharded-equals-replicated", "it raised ValueError")
class NeedsEqualShards(PlainParallel):
    def gather(self, replica, updated):
        every = replica.peers.exchange(updated)
        return {name: np.stack([one[name] for one in every]).ravel() for name in updated}


@fails("parallel.sharded-round-trip", "rank 0, step 4, weights")
class SavesFirstRanksMoments(PlainParallel):
    def own_moments(self, replica, name, shards):
        return super().own_moments(replica, name, shards) * (replica.peers.rank == 0)


@fails("parallel.sharded-round-trip", "rank 1, weights after the load")
class LoadsOnFirstRank(PlainParallel):
    def load(self, replica, folder):
        if replica.peers.rank == 0:
            super().load(replica, folder)


@fails("parallel.reshard", "3 ranks, sharded, new processes load what 2 ranks saved")
class ResizesItsShard(PlainParallel):
    def own_moments(self, replica, name, shards):
        own = shards[replica.peers.rank % len(shards)][name]
        return np.stack([np.resize(moment, len(replica.shares[name])) for moment in own])


@fails("parallel.reshard", "it raised IndexError")
class ReadsItsOwnFile(PlainParallel):
    def own_moments(self, replica, name, shards):
        if len(shards) <= replica.peers.rank:
            return shards[replica.peers.rank][name]
        return super().own_moments(replica, name, shards)


@fails("parallel.minimize-refused", "actual: it returned")
class Minimizes(PlainParallel):
    def minimize(self, replica, batch):
        self.backward(replica, [batch])
        self.step(replica)


@fails("parallel.minimize-refused", "actual: RuntimeError: no")
class RefusesWithoutAdvice(PlainParallel):
    def minimize(self, replica, batch):
        raise RuntimeError("no")
