import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import torch_transformer
from mlp import problem, reference_steps, torch_model, torch_steps
from racing import Side
from threadpoolctl import threadpool_limits

import trainref
import trainref.nn.functional as F

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "transformer.py"))


@pytest.fixture
def threads(request):
    torch.set_num_threads(request.param)
    with threadpool_limits(request.param):
        yield request.param
    torch.set_num_threads(1)


def products(weights, inputs):
    """The five matrix products that no step can do without."""
    first, _, second, _ = weights
    hidden, logits = inputs @ first, inputs @ first @ second
    pairs = [(inputs, first), (hidden, second), (hidden.T, logits), (logits, second.T), (inputs.T, hidden)]
    jobs = [(x, y, x @ y) for x, y in pairs]

    def steps(count):
        for x, y, out in jobs * count:
            np.matmul(x, y, out=out)

    return steps


@pytest.mark.parametrize(
    ("hidden", "mode", "threads", "target"),
    [(10, "eager", 1, 2), (10, "graph", 1, 3), (1024, "eager", 1, 1), (1024, "eager", 2, 1)],
    indirect=["threads"],
)
def test_adam_step(race, hidden, mode, threads, target):
    weights, inputs, labels = problem(hidden)
    ours = reference_steps(weights, inputs, labels, graph=mode == "graph")
    fused = torch_steps(torch_model(weights), inputs, labels)
    paddles = reference_steps(weights, inputs, labels, api=paddle)
    assert [fused(3).item(), paddles(3).item()] == pytest.approx([ours(3).item()] * 2, rel=1e-3)
    count = 100 if hidden == 10 else 20

    def side(steps):
        # An idle pool spins for a while, which would take a core from the next side.
        return Side(partial(steps, count), partial(time.sleep, 0.15 * (threads > 1)))

    beside = {"floor: the matrix products": side(products(weights, inputs))}
    beside |= {"Paddle": side(paddles)} if threads == 1 else {}
    title = f"Adam step, 784-{hidden}-10, {mode}" + (", 2 threads" if threads > 1 else "")
    race(title, side(ours), {"torch fused": side(fused)}, beside, target=target, rounds=15, per=count)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_transformer_step(race, mode):
    trainref.seed(0)
    ids, following = np.random.default_rng(0).integers(0, 96, (2, 32, EXAMPLE["CONTEXT"]))
    model, peer = EXAMPLE["Transformer"](96), torch_transformer.Transformer(96)
    peer.copy_from(model)
    if mode == "graph":
        trainref.jit.to_static(model)
    clip = trainref.nn.ClipGradByGlobalNorm(1)
    optimizer = trainref.optimizer.AdamW(1e-3, parameters=model.parameters(), grad_clip=clip)
    peers_optimizer = torch.optim.AdamW(peer.parameters(), 1e-3, fused=True)

    def ours():
        for _ in range(5):
            loss = F.cross_entropy(model(trainref.to_tensor(ids)), trainref.to_tensor(following))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
        return loss.item()

    def theirs():
        for _ in range(5):
            logits = peer(torch.from_numpy(ids)).flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(following).flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 1, foreach=True)
            peers_optimizer.step()
            peers_optimizer.zero_grad()
        return loss.item()

    model.eval(), peer.eval()  # the two draw different masks
    assert ours() == pytest.approx(theirs(), rel=1e-3)
    model.train(), peer.train()
    race(f"Transformer step, {mode}", ours, {"torch": theirs}, target=1 / 1.5, rounds=25, per=5)
