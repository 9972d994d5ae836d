"""A loop for several ranks. Each writes its own file of a snapshot, and rank 0 commits them together."""

import pickle
import shutil
from pathlib import Path

import numpy as np

from plain.model import Adam, Mlp
from plain.precision import Scaler, are_finite, rounded
from trainconform.backend import Snapshot, TrainerPart


class PlainRankTrainer(TrainerPart):
    supports = ("hooks", "save_every", "keep", "resume", "shuffle", "dropout", "precision", "loss_scale")

    def __init__(self, peers):
        self.peers = peers

    def train(self, plan, probe):
        self.plan, self.folder, self.rank = plan, Path(plan.directory), self.peers.rank
        self.model = Mlp(plan.net)
        self.adam = Adam(self.model, plan.learning_rate)
        self.done, self.epoch, self.unread = 0, 0, []
        self.generator = np.random.default_rng([plan.seed, self.rank])
        self.scaler = plan.loss_scale and Scaler(plan.loss_scale)
        if plan.resume and self.snapshots(self.folder):
            self.restore(self.snapshots(self.folder)[-1].path)
        while self.done < plan.steps:
            ids, inputs, targets = self.batch()
            kept = self.generator.random(32) >= plan.dropout
            scale = self.scaler and self.scaler.scale
            probe.update(self.done, ids, plan.learning_rate, self.model.values, kept, loss_scale=scale)
            if plan.precision:
                probe.computed(rounded(self.model.outputs(inputs, training=True), plan.precision))
            self.step(self.model.gradients(inputs, targets, kept[: targets.shape[1]]))
            self.done += 1
            for hook in plan.hooks:
                probe.fired(hook)
            if plan.save_every and self.done % plan.save_every == 0:
                self.save()
        return self.model.values

    def step(self, gradients):
        every = self.peers.exchange(self.scaler.through_float16(gradients) if self.scaler else gradients)
        if not (self.scaler and self.overflowed(every)):
            self.adam.step({name: self.average([one[name] for one in every]) for name in every[0]})
        if self.scaler:
            self.update_scale(every)

    def overflowed(self, by_rank):
        return not all(map(are_finite, by_rank))

    def update_scale(self, by_rank):
        self.scaler.update(self.overflowed(by_rank))

    def average(self, gradients):
        return sum(gradients) / len(gradients)

    def share_of(self, rows):
        size = self.peers.size
        return list(np.resize(rows, -(-len(rows) // size) * size)[self.rank :: size])

    def batch(self):
        plan = self.plan
        if not self.unread:
            order = np.random.default_rng([plan.seed, self.epoch]).permutation(plan.samples)
            self.epoch, self.unread = self.epoch + 1, self.share_of(order if plan.shuffle else np.sort(order))
        indices, self.unread = self.unread[: plan.batch_size], self.unread[plan.batch_size :]
        dataset = plan.dataset()
        return [np.stack(column) for column in zip(*(dataset[index] for index in indices), strict=True)]

    # Saving

    def save(self):
        draft = self.folder / f"draft-{self.done}"
        self.write(draft)
        self.peers.exchange()
        if self.rank == 0:
            draft.rename(self.folder / f"step-{self.done}")
            self.rotate()

    def write(self, folder):
        state = {name: getattr(self, name) for name in ("done", "epoch", "unread", "generator", "scaler")}
        state |= {"weights": self.model.values, "adam": self.adam.state, "size": self.peers.size}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"rank-{self.rank}").write_bytes(pickle.dumps(state))

    def rotate(self):
        for snapshot in self.snapshots(self.folder)[: -self.plan.keep] if self.plan.keep else []:
            shutil.rmtree(snapshot.path)

    # Resuming

    def read(self, path, rank):
        return pickle.loads((path / f"rank-{rank}").read_bytes())

    def own_state(self, path):
        return self.read(path, self.rank)

    def share_anew(self, unread_by_rank):
        return self.share_of(np.concatenate(unread_by_rank).astype(int))

    def restore(self, path):
        first = self.read(path, 0)
        if first["size"] == self.peers.size:
            state = self.own_state(path)
        else:
            unread = [self.read(path, rank)["unread"] for rank in range(first["size"])]
            generator = np.random.default_rng([self.plan.seed, self.rank, first["done"]])
            state = first | {"unread": self.share_anew(unread), "generator": generator}
        self.model.values, self.adam.state = state.pop("weights"), state.pop("adam")
        vars(self).update(state)

    def snapshots(self, directory):
        found = [Snapshot(int(path.name[5:]), path) for path in directory.glob("step-*")]
        return sorted(found, key=lambda snapshot: snapshot.step)

    def weights(self, snapshot):
        return self.read(snapshot.path, 0)["weights"]
