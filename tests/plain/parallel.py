"""Data parallelism with no MPI. A shard is a run of each flattened parameter, and each rank saves its own."""

import os
import sys
from dataclasses import replace

import numpy as np

from plain import ranks
from plain.model import Mlp
from plain.rank_trainer import PlainRankTrainer
from trainconform.backend import Group, ParallelPart


class Replica:
    def __init__(self, plan, peers):
        self.plan, self.peers = plan, peers
        self.values = plan.net.weights()
        self.groups = {
            name: group for group in plan.groups or [Group(tuple(self.values))] for name in group.names
        }
        self.shares = {name: np.arange(value.size) for name, value in self.values.items()}
        if plan.sharded:
            self.shares = {
                name: np.array_split(whole, peers.size)[peers.rank] for name, whole in self.shares.items()
            }
        self.count = 0
        self.moments = {name: np.zeros((2, len(share)), np.float32) for name, share in self.shares.items()}

    def local_gradients(self, batch):
        """Of the parameters that the batch uses."""
        layers = [layer for layer in range(len(self.values) // 2) if not (batch.bypass and layer == 1)]
        names = {f"{kind}{new}": f"{kind}{old}" for new, old in enumerate(layers) for kind in "wb"}
        model = Mlp(replace(self.plan.net, sizes=self.plan.net.sizes[: len(layers) + 1]))
        model.values = {new: self.values[old] for new, old in names.items()}
        return {names[new]: value for new, value in model.gradients(batch.inputs, batch.targets).items()}


class PlainParallel(ParallelPart):
    supports = ("sharded", "groups", "clip_norm", "accumulate", "unused")
    sharding = "stage 1, in which each rank has the moments of a run of every parameter"
    loopback_only = True
    trainer_class = PlainRankTrainer
    timeout = None

    def launch_command(self, world, script):
        return [sys.executable, "-P", ranks.__file__, str(world.size), script]

    def set_timeout(self, seconds):
        self.timeout = seconds

    def join(self, world, rank):
        self.peers = ranks.Peers(
            world.folder, int(os.environ["PLAIN_RANK"]) if rank is None else rank, world.size
        )
        self.peers.timeout = self.timeout
        return self.peers.rank

    def trainer(self):
        return self.trainer_class(getattr(self, "peers", None))

    def build(self, plan):
        replica = Replica(plan, ranks.Alone() if plan.alone else self.peers)
        self.broadcast(replica)
        return replica

    def broadcast(self, replica):
        replica.values = replica.peers.exchange(replica.values)[0]

    def read(self, replica):
        return replica.values

    # Gradients

    def backward(self, replica, batches):
        each = [replica.local_gradients(batch) for batch in batches]
        replica.local = {name: self.accumulate(replica, [one[name] for one in each]) for name in each[0]}
        replica.gradients = self.reduce(replica)

    def accumulate(self, replica, gradients):
        return sum(gradients) / len(gradients)

    def reduce(self, replica):
        # Last rank first: no order of summation is prescribed.
        every = replica.peers.exchange(replica.local)[::-1]
        found = {name: [one[name] for one in every if name in one] for name in replica.values}
        return {name: self.average(replica, each) if each else None for name, each in found.items()}

    def average(self, replica, gradients):
        return sum(gradient / replica.peers.size for gradient in gradients)

    def gradients(self, replica):
        return replica.gradients

    # Updates

    def step(self, replica):
        plan = replica.plan
        mine = {
            name: gradient.ravel()[replica.shares[name]]
            for name, gradient in replica.gradients.items()
            if gradient is not None
        }
        scale = min(1, plan.clip_norm / self.norm(replica, mine)) if plan.clip_norm else 1
        replica.count += 1
        updated = {name: self.update(replica, name, scale * gradient) for name, gradient in mine.items()}
        if plan.sharded:
            updated = self.gather(replica, updated)
        replica.values |= {name: flat.reshape(replica.values[name].shape) for name, flat in updated.items()}

    def norm(self, replica, mine):
        squares = sum(float(np.sum(gradient**2)) for gradient in mine.values())
        return (sum(replica.peers.exchange(squares)) if replica.plan.sharded else squares) ** 0.5

    def group(self, replica, name):
        return replica.groups[name]

    def update(self, replica, name, gradient):
        group, weight = self.group(replica, name), replica.values[name].ravel()[replica.shares[name]]
        change = gradient + group.weight_decay * weight
        if replica.plan.optimizer == "adam":
            mean, square = moments = replica.moments[name]
            moments[:] = 0.9 * mean + 0.1 * change, 0.999 * square + 0.001 * change**2
            change = mean / (1 - 0.9**replica.count) / (np.sqrt(square / (1 - 0.999**replica.count)) + 1e-8)
        return weight - replica.plan.learning_rate * group.rate_factor * change

    def gather(self, replica, updated):
        every = replica.peers.exchange(updated)
        return {name: np.concatenate([one[name] for one in every]) for name in updated}

    # Files

    def save(self, replica, folder):
        np.savez(folder / f"moments-{replica.peers.rank}.npz", **replica.moments)
        if replica.peers.rank == 0:
            np.savez(folder / "model.npz", count=replica.count, **replica.values)

    def load(self, replica, folder):
        replica.values = dict(np.load(folder / "model.npz"))
        replica.count = int(replica.values.pop("count"))
        shards = [dict(np.load(path)) for path in sorted(folder.glob("moments-*"))]
        replica.moments = {name: self.own_moments(replica, name, shards) for name in replica.values}

    def own_moments(self, replica, name, shards):
        return np.concatenate([shard[name] for shard in shards], axis=1)[:, replica.shares[name]]
