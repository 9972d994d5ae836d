"""A loop for several ranks. Each writes its own file of a snapshot, and rank 0 commits them together."""

import copy
import hashlib
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from plain.model import Adam, Mlp
from plain.precision import Scaler, are_finite, rounded
from trainconform.backend import Snapshot, TrainerPart


class PlainRankTrainer(TrainerPart):
    supports = (
        *("hooks", "save_every", "keep", "resume", "background"),
        *("shuffle", "dropout", "precision", "loss_scale"),
    )

    def __init__(self, peers):
        self.peers = peers

    def train(self, plan, probe):
        self.plan, self.folder, self.rank = plan, Path(plan.directory), self.peers.rank
        self.model = Mlp(plan.net)
        self.adam = Adam(self.model, plan.learning_rate)
        self.done, self.epoch, self.unread = 0, 0, []
        self.generator = np.random.default_rng([plan.seed, self.rank])
        self.scaler = plan.loss_scale and Scaler(plan.loss_scale)
        self.writer, self.writing = ThreadPoolExecutor(1), None
        if plan.resume and self.snapshots(self.folder):
            self.resume()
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
        self.finish_save()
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
        """A background save is committed by the next save, or at the end."""
        self.finish_save()
        draft, state = self.draft_for(self.done), self.state()
        if self.plan.background:
            self.writing = self.done, self.writer.submit(self.write, draft, state)
        else:
            self.write(draft, state)
            self.commit(self.done)

    def finish_save(self):
        if self.writing:
            (step, written), self.writing = self.writing, None
            self.wait_for(written)
            self.commit(step)

    def wait_for(self, written):
        written.result()

    def draft_for(self, step):
        return self.folder / f"draft-{step}"

    def commit(self, step):
        self.peers.exchange()
        if self.rank == 0:
            self.publish(self.draft_for(step), self.folder / f"step-{step}")
            self.rotate()

    def publish(self, draft, path):
        if path.exists():
            self.discard(path)
        draft.rename(path)

    def discard(self, path):
        shutil.rmtree(self.folder / "old", ignore_errors=True)
        shutil.rmtree(path.rename(self.folder / "old"))

    def live_state(self):
        state = {name: getattr(self, name) for name in ("done", "epoch", "unread", "generator", "scaler")}
        return state | {"weights": self.model.values, "adam": self.adam.state, "size": self.peers.size}

    def state(self):
        return copy.deepcopy(self.live_state())

    def write(self, folder, state=None):
        folder.mkdir(parents=True, exist_ok=True)
        data = pickle.dumps(state or self.state())
        (folder / f"rank-{self.rank}").write_bytes(data + hashlib.md5(data).digest())

    def rotate(self):
        for snapshot in self.snapshots(self.folder)[: -self.plan.keep] if self.plan.keep else []:
            self.discard(snapshot.path)

    # Resuming

    def resume(self):
        for snapshot in self.snapshots(self.folder)[::-1]:
            if self.agree(self.is_sound(snapshot)):
                return self.restore(snapshot.path)
        raise ValueError("every snapshot is damaged")

    def agree(self, is_sound):
        return all(self.peers.exchange(is_sound))

    def is_sound(self, snapshot):
        try:
            size = self.read(snapshot.path, 0)["size"]
            return all(self.is_shard_sound(snapshot, rank) for rank in range(size))
        except Exception:
            return False

    def is_shard_sound(self, snapshot, rank):
        return self.has_its_checksum(snapshot.path / f"rank-{rank}") and self.is_of_its_step(snapshot, rank)

    def has_its_checksum(self, path):
        data = path.read_bytes()
        return hashlib.md5(data[:-16]).digest() == data[-16:]

    def is_of_its_step(self, snapshot, rank):
        return self.read(snapshot.path, rank)["done"] == snapshot.step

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
