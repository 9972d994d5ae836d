import importlib.util
import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_transformer
from mlp import problem, reference_steps, repeated, torch_model, torch_steps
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
    [(10, "eager", 1, 2), (10, "graph", 1, 3.5), (1024, "eager", 1, 1), (1024, "eager", 2, 1)],
    indirect=["threads"],
)
def test_adam_step(race, hidden, mode, threads, target):
    weights, inputs, labels = problem(hidden)
    ours = reference_steps(weights, inputs, labels, graph=mode == "graph")
    fused = torch_steps(torch_model(weights), inputs, labels)
    others = {}
    if threads == 1 and importlib.util.find_spec("paddle"):
        others["Paddle"] = reference_steps(weights, inputs, labels, api=importlib.import_module("paddle"))
    if mode == "graph":
        others["torch.compile"] = torch_steps(torch_model(weights), inputs, labels, compiled=True)
    expected = pytest.approx(ours(5).item(), rel=1e-3)
    assert all(steps(5).item() == expected for steps in (fused, *others.values()))
    count = 100 if hidden == 10 else 20

    def side(steps):
        # An idle pool spins for a while, which would take a core from the next side.
        return Side(partial(steps, count), partial(time.sleep, 0.15 * (threads > 1)))

    beside = {"floor: the matrix products": side(products(weights, inputs))}
    beside |= {name: side(steps) for name, steps in others.items()}
    title = f"Adam step, 784-{hidden}-10, {mode}" + (", 2 threads" if threads > 1 else "")
    race(title, side(ours), {"torch fused": side(fused)}, beside, target=target, rounds=15, per=count)


def transformer_steps(model, ids, following, graph):
    clip = trainref.nn.ClipGradByGlobalNorm(1)
    optimizer = trainref.optimizer.AdamW(1e-3, parameters=model.parameters(), grad_clip=clip)

    def step(ids, following):
        loss = F.cross_entropy(model(ids), following)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss

    return repeated(
        trainref.jit.to_static(step) if graph else step, *map(trainref.to_tensor, (ids, following))
    )


def torch_transformer_steps(model, ids, following, compiled):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    def loss_of(ids, following):
        return torch.nn.functional.cross_entropy(model(ids).flatten(0, 1), following.flatten())

    loss_of = torch.compile(loss_of) if compiled else loss_of

    def step(ids, following):
        loss = loss_of(ids, following)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return repeated(step, *map(torch.from_numpy, (ids, following)))


@pytest.mark.parametrize(("mode", "target"), [("eager", 1), ("graph", 1.2)])
def test_transformer_step(race, mode, target):
    trainref.seed(0)
    batch = np.random.default_rng(0).integers(0, 96, (2, 32, EXAMPLE["CONTEXT"]))
    model, peer, compiled = EXAMPLE["Transformer"](96), *map(torch_transformer.Transformer, (96, 96))
    peer.copy_from(model), compiled.copy_from(model)
    ours = transformer_steps(model, *batch, graph=mode == "graph")
    theirs = torch_transformer_steps(peer, *batch, compiled=False)

    model.eval(), peer.eval()  # the two draw different masks
    assert ours(5).item() == pytest.approx(theirs(5).item(), rel=1e-3)
    model.train(), peer.train()
    beside = {}
    if mode == "graph":  # the race's first turn compiles it, and is not counted
        beside["torch.compile"] = partial(torch_transformer_steps(compiled, *batch, compiled=True), 5)
    title = f"Transformer step, {mode}"
    race(title, partial(ours, 5), {"torch": partial(theirs, 5)}, beside, target=target, rounds=25, per=5)
