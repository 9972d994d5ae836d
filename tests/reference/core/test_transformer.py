"""The operators are enough for a causal transformer, which learns and resumes bit for bit."""

import copy
import math

import trainref
import trainref.nn.functional as F
from trainref import nn
from trainref.optimizer import AdamW, lr

SYMBOLS, HALF, WIDTH, HEADS = 6, 3, 32, 2


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)
        )

    def forward(self, x):
        parts = self.qkv(x).split(3, axis=-1)
        q, k, v = (part.reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3]) for part in parts)
        scores = trainref.matmul(q, k, transpose_y=True) / math.sqrt(WIDTH // HEADS)
        future = trainref.triu(trainref.ones(scores.shape[-2:], "bool"), 1)
        attended = F.softmax(scores.masked_fill(future, -math.inf)) @ v
        x = x + self.merge(attended.transpose([0, 2, 1, 3]).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Layer):
    def __init__(self):
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.positions = nn.Embedding(2 * HALF, WIDTH)
        self.blocks = nn.Sequential(Block(), nn.LayerNorm(WIDTH))

    def forward(self, ids):
        x = self.symbols(ids) + self.positions(trainref.arange(ids.shape[1]))
        return self.blocks(x) @ self.symbols.weight.T


def repeats(count):
    """Return sequences whose second half repeats the first: only attention can predict it."""
    half = trainref.randint(SYMBOLS, shape=[count, HALF])
    return trainref.concat([half, half], axis=1)


class Run:
    def __init__(self, seed):
        trainref.seed(seed)
        self.model = Transformer()
        self.schedule = lr.LinearWarmup(lr.CosineAnnealingDecay(0.01, 120), 10, 0.001, 0.01)
        clip = nn.ClipGradByGlobalNorm(1)
        self.optimizer = AdamW(self.schedule, parameters=self.model.parameters(), grad_clip=clip)

    def train(self, steps):
        for _ in range(steps):
            ids = repeats(32)
            F.cross_entropy(self.model(ids[:, :-1])[:, HALF - 1 :], ids[:, HALF:]).backward()
            self.optimizer.step()
            self.optimizer.clear_grad()
            self.schedule.step()
        return [parameter.tolist() for parameter in self.model.parameters()]


def test_it_learns_to_repeat_without_seeing_the_future():
    run = Run(seed=0)
    run.train(120)
    model, ids = run.model.eval(), repeats(200)
    logits = model(ids[:, :-1])
    assert (logits[:, HALF - 1 :].argmax(-1) == ids[:, HALF:]).mean() > 0.98
    assert (model(ids[:, :2]) - logits[:, :2]).abs().max() < 1e-4


def test_it_resumes_exactly():
    run = Run(seed=0)
    run.train(12)
    saved = copy.deepcopy([run.model.state_dict(), run.optimizer.state_dict(), trainref.get_rng_state()])
    expected = run.train(3)
    resumed = Run(seed=1)
    resumed.model.set_state_dict(saved[0])
    resumed.optimizer.set_state_dict(saved[1])
    trainref.set_rng_state(saved[2])
    assert resumed.train(3) == expected
