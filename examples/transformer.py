"""Train a small character-level transformer in graph mode, and export it.

    pip install onnx
    python examples/transformer.py --kill-at 500    # kills itself at step 500
    python examples/transformer.py                  # resumes from the last snapshot

The final weights match an uninterrupted run's. The default text is the reference manual that comes with
Python for `help()`: copyright the Python Software Foundation, under the PSF License.
"""

import argparse
import math
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import trainref
import trainref.nn.functional as F
from trainref import jit, nn, onnx
from trainref.io import DataLoader, Dataset
from trainref.optimizer import AdamW
from trainref.optimizer.lr import CosineAnnealingDecay, LinearWarmup
from trainref.static import InputSpec
from trainref.training import Evaluator, JsonLog, ProgressBar, Snapshot, StandardUpdater, Trainer, report

CONTEXT = 32


class Block(nn.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, 1 / math.sqrt(width // heads)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = self.qkv(x).split(3, axis=-1)
        # In reshape, 0 keeps that dimension's size. Each result is [batch, heads, length, head width].
        q, k, v = (part.reshape([0, 0, self.heads, -1]).transpose([0, 2, 1, 3]) for part in parts)
        scores = trainref.matmul(q, k, transpose_y=True) * self.scale
        causal_mask = trainref.triu(trainref.full(scores.shape[-2:], -math.inf), 1)
        attended = F.softmax(scores + causal_mask) @ v
        x = x + self.merge(attended.transpose([0, 2, 1, 3]).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Layer):
    """Maps token ids [batch, length] to next-token logits [batch, length, vocab_size]."""

    def __init__(self, vocab_size, context=CONTEXT, width=64, heads=4, depth=2):
        super().__init__()
        self.symbols, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        self.dropout = nn.Dropout(0.05)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, ids):
        x = self.symbols(ids) + self.positions(trainref.arange(ids.shape[1]))
        return self.head(self.blocks(self.dropout(x)))


class Windows(Dataset):
    """Non-overlapping windows of CONTEXT ids. The targets are the same ids, shifted by one."""

    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return (len(self.ids) - 1) // CONTEXT

    def __getitem__(self, index):
        window = self.ids[index * CONTEXT :][: CONTEXT + 1]
        return window[:-1], window[1:]


class Updater(StandardUpdater):
    @jit.to_static
    def update_core(self, batch):
        ids, targets = batch
        loss = F.cross_entropy(self.model(ids), targets)
        loss.backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        report("loss", loss)


class HeldOut(Evaluator):
    def evaluate_core(self, batch):
        ids, targets = batch
        report("held_out", F.cross_entropy(self.model(ids), targets))


def read_text(path):
    if path is not None:
        return path.read_text(encoding="utf-8")
    # Drop duplicate paragraphs, which would leak training text into the held-out set.
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def bigram_loss(train, held_out, vocab_size):
    """Return the held-out loss of a smoothed bigram model, as a baseline."""
    counts = np.full((vocab_size, vocab_size), 0.1)
    np.add.at(counts, (train[:-1], train[1:]), 1)
    return -np.log(counts / counts.sum(axis=1, keepdims=True))[held_out[:-1], held_out[1:]].mean()


def generate(model, ids, count, temperature=0.7):
    """Extend `ids` by `count` tokens, sampled with the Gumbel-max trick."""
    random, ids = np.random.default_rng(0), list(ids)
    with trainref.no_grad():
        for _ in range(count):
            logits = model(trainref.to_tensor([ids[-CONTEXT:]])).numpy()[0, -1]
            ids.append(np.argmax(logits / temperature + random.gumbel(size=len(logits))))
    return ids


def main(text, out, steps, kill_at):
    trainref.seed(0)
    alphabet, ids = np.unique(list(text), return_inverse=True)
    train, held_out = np.split(ids, [len(ids) * 9 // 10])

    model = Transformer(len(alphabet))
    schedule = LinearWarmup(CosineAnnealingDecay(0.01, steps), 30, 0.001, 0.01)
    optimizer = AdamW(schedule, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))
    loader = DataLoader(Windows(train), batch_size=32, shuffle=True)

    trainer = Trainer(Updater(model, optimizer, loader), (steps, "iteration"), out)
    trainer.extend(lambda _: schedule.step(), name="schedule")
    trainer.extend(JsonLog(), trigger=(50, "iteration"))
    trainer.extend(ProgressBar())
    trainer.extend(Snapshot(max_size=2), trigger=(50, "iteration"))
    if kill_at:
        trainer.extend(lambda _: signal.raise_signal(signal.SIGKILL), trigger=(kill_at, "iteration"))
    trainer.run()

    loss = HeldOut(model, DataLoader(Windows(held_out), batch_size=64)).evaluate()["held_out"]
    print(f"held-out loss: {loss:.3f} nats per character")
    print(f"bigram baseline: {bigram_loss(train, held_out, len(alphabet)):.3f}")
    print("sample:", "".join(alphabet[generate(model.eval(), held_out[:CONTEXT], 300)]), sep="\n")

    input_spec = [InputSpec([None, None], "int64", "ids")]
    jit.save(model, out / "model", input_spec)
    onnx.export(model, out / "model", input_spec)
    (out / "alphabet.txt").write_bytes("".join(alphabet).encode())
    print(f"wrote model.trainref, model.onnx and alphabet.txt to {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text file to train on")
    parser.add_argument("--out", type=Path, default="result/transformer", help="output folder")
    parser.add_argument("--steps", type=int, default=1500, help="number of training steps")
    parser.add_argument("--kill-at", type=int, metavar="ITERATION", help="kill the job at this iteration")
    arguments = parser.parse_args()
    try:
        text = read_text(arguments.text)
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"cannot read {arguments.text}: {error}")
    if len(text) < (least := 20 * CONTEXT):
        sys.exit(f"the text has {len(text)} characters; expected at least {least}")
    main(text, arguments.out, arguments.steps, arguments.kill_at)
