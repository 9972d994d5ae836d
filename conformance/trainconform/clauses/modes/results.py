"""A model in graph mode must behave as it does in eager mode, which is the control."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np

from trainconform.backend import Array, Arrays, GraphPart, GraphPlan, Net
from trainconform.backend.part import absent
from trainconform.clause import Level, clause
from trainconform.clauses.modes.trials import (
    run_control,
    run_in_both_modes,
    run_trial,
    unless_any_graph_fails,
)
from trainconform.harness.expect import expect, expect_equal, expect_same_bits
from trainconform.harness.verdict import Violation, scenario
from trainconform.scenarios import mlp
from trainconform.scenarios.graphs.driver import (
    DROPOUT,
    ModelDriver,
    ModelMode,
    with_batch_norm,
    with_dropout,
)
from trainconform.scenarios.graphs.values import batch, expect_close

_WIDE = Net(sizes=(4, 5, 64))
"""Enough outputs that two dropout masks are never alike by chance."""
_STEPS, _RATE = 5, 0.1


def _gradients(
    model: ModelDriver, weights: Arrays, inputs: Array, targets: Array, mask: Array | float = 1.0
) -> Arrays:
    scale = 1.0 if model.plan.custom_gradient is None else model.plan.custom_gradient
    return mlp.gradients(
        model.plan.net, weights, inputs, targets, dropout_mask=mask, tanh_gradient_scale=scale
    )


def _expect_all_close(actual: Mapping[str, Array | None], expected: Arrays, subject: str) -> None:
    for name in expected:
        if (array := actual[name]) is None:
            raise Violation(subject, f"one for {name}", "there is none")
        expect_close(array, expected[name], subject, name)


def _calls(model: ModelDriver, label: str) -> None:
    weights = model.plan.net.weights()
    for number in range(2):
        inputs, targets = batch(model.plan, number)
        with model.scenario(f"{label}, batch {number + 1}"):
            model.expect_outputs(inputs, weights)
            _, gradients = model.gradients(inputs, targets)
            _expect_all_close(gradients, _gradients(model, weights, inputs, targets), "the gradients")


def _training(model: ModelDriver, label: str) -> None:
    weights = model.plan.net.weights()
    for step in range(1, _STEPS + 1):
        inputs, targets = batch(model.plan, step)
        gradients = _gradients(model, weights, inputs, targets)
        weights = {name: value - _RATE * gradients[name] for name, value in weights.items()}
        with model.scenario(f"{label}, trained by SGD"):
            model.step(inputs, targets, _RATE)
            _expect_all_close(model.read(), weights, f"the weights after step {step}")
    model.require_mode()


def _whole_run(model: ModelDriver) -> None:
    _calls(model, "an MLP")
    _training(model, "an MLP")
    inputs, _ = batch(model.plan, 0, rows=5)
    with model.scenario("an MLP, on a shorter batch than before"):
        model.expect_outputs(inputs)


@clause(
    "modes.same-results",
    Level.CORE,
    source="Paddle's tests that run once in each mode; paddle.jit.to_static; torch.compile",
    cost="A model debugged in eager mode computes or learns something different once it is captured.",
    cure="Look for a value or size frozen at the first call, or a different backward pass. Build both modes "
    "from the same operator definitions.",
)
def same_results(graph: GraphPart) -> None:
    """Eager and graph mode give the same outputs, gradients and training run.

    An MLP runs two batches, 5 SGD steps and a smaller batch. Each mode must match the suite's float64 values
    within 5e-5 of each array's largest element. In every `modes` clause, the result is `not-run` if graph
    mode still runs the model's Python code after 10 identical calls.
    """
    run_control(graph, GraphPlan(), _whole_run)
    run_trial(graph, GraphPlan(), ModelMode.GRAPH, _whole_run)


def _mask_in(found: Array, before_dropout: Array) -> Array:
    """Infers dropout's mask from the outputs, and checks the outputs against it."""
    expect_equal(found.shape, before_dropout.shape, "the shape of the outputs")
    mask: Array = (found != 0) / (1 - DROPOUT)
    dropped = float(np.mean(mask == 0))
    # Nearly 8 standard deviations.
    expect(abs(dropped - DROPOUT) < 0.15, "the outputs dropped", f"about {DROPOUT:.0%}", f"{dropped:.0%}")
    expect_close(found, before_dropout * mask, "the outputs that dropout keeps")
    return mask


def _switching(model: ModelDriver) -> dict[str, Arrays]:
    """Switches between train and eval. Returns the model's values after each training call, by scenario."""
    history, after_training = [], {}
    for number, training in enumerate((True, False, True, False)):
        history.append("train" if training else "eval")
        label = f"one call each in {', '.join(history)}"
        inputs, before = batch(model.plan, number)[0], model.read()
        expected = mlp.outputs(model.plan.net, before, inputs, training)
        with model.scenario(label):
            model.set_training(training)
            found = model.forward(inputs)
            if training and model.plan.dropout:
                _mask_in(found, expected)
            else:
                expect_close(found, expected, f"the outputs in {history[-1]}")
            if training:
                after_training[label] = model.read()
            else:
                expect_same_bits(model.read(), before, "the model's values after a call in eval")
    # Either train or eval may have fallen back to eager mode.
    model.require_mode()
    with model.scenario("back in train"):
        model.set_training(True)
        model.forward(inputs)
    return after_training


@clause(
    "modes.train-eval",
    Level.CORE,
    source="Paddle, test_train_eval; Layer.train and Layer.eval",
    cost="Validation runs with dropout, or training runs without it and with frozen statistics.",
    cure="Include the training flag in the graph's cache key, and keep buffer updates in the graph.",
)
def train_eval(graph: GraphPart) -> None:
    """A captured model follows switches between training and evaluation as an eager one does.

    A model with dropout and batch normalization is called in train, eval, train and eval. In train it must
    apply dropout (any mask), use batch statistics, and update the running statistics as eager mode does. In
    eval it must drop nothing, use the running statistics and change nothing.
    """
    plan = with_batch_norm(graph, with_dropout(graph, GraphPlan(net=_WIDE)))
    if not (plan.dropout or plan.net.batch_norm):
        raise absent("graph.dropout")
    eager, captured = run_in_both_modes(graph, plan, _switching)
    for label, expected in eager.items():
        with scenario(f"{ModelMode.GRAPH}: {label}"):
            _expect_all_close(captured[label], expected, "the model's values, against eager mode's")


def _like_the_built_in(model: ModelDriver) -> None:
    label = "the built-in tanh" if model.plan.custom_gradient is None else "a user's tanh"
    _calls(model, label)
    _training(model, label)
    inputs, _ = batch(model.plan, 0)
    with model.scenario(f"{label}, evaluated after training"):
        model.evaluate()
        model.expect_outputs(inputs)


@clause(
    "modes.custom-op",
    Level.CORE,
    source="Paddle, the custom ReLU's test_dynamic and test_train_eval; PyLayer; torch.autograd.Function",
    cost="A straight-through or clipped gradient is silently replaced, and the model learns something else.",
    cure="Record the operator as one node with its backward, instead of tracing into its forward.",
)
def custom_op(graph: GraphPart) -> None:
    """In both modes, a custom operator matches the built-in one, and its own backward is used.

    A custom tanh must match the built-in's outputs, gradients, 5 SGD steps and evaluation. Then its backward
    halves the gradient, which differentiating its forward would not do.
    """
    run_control(graph, GraphPlan(), _like_the_built_in)

    def try_both_rules(mode: ModelMode) -> None:
        run_trial(graph, GraphPlan(custom_gradient=1.0), mode, _like_the_built_in)
        label = "a user's tanh whose rule halves the gradient"
        run_trial(graph, GraphPlan(custom_gradient=0.5), mode, lambda model: _calls(model, label))

    try_both_rules(ModelMode.EAGER)
    with unless_any_graph_fails(graph, _like_the_built_in):
        try_both_rules(ModelMode.GRAPH)


def _dropout_masks(model: ModelDriver) -> None:
    weights, (inputs, targets) = model.plan.net.weights(), batch(model.plan, 0)
    before_dropout = mlp.outputs(model.plan.net, weights, inputs)

    def masks_after(seed: int) -> list[Array]:
        with model.under_test("seeding"):
            model.part.seed(seed)
        return [_mask_in(model.forward(inputs), before_dropout) for _ in range(3)]

    def expect_unrelated(first: Array, second: Array, subject: str) -> None:
        # Independent masks agree in 62.5% of places, give or take 2.1.
        alike = float(np.mean(first == second))
        expect(alike < 0.8, subject, "another mask", f"the masks agree in {alike:.0%} of places")

    # A capture may consume random numbers, so the seed is set only after the warm-up.
    with model.scenario("dropout, with a backward pass"):
        for _ in range(2):
            outputs, gradients = model.gradients(inputs, targets)
            expected = _gradients(model, weights, inputs, targets, _mask_in(outputs, before_dropout))
            _expect_all_close(gradients, expected, "the gradients for the mask that the outputs show")
        model.forward(inputs)
    model.require_mode()
    with model.scenario("dropout, 3 calls on the same inputs"):
        masks = masks_after(1)
        for (one, first), (other, second) in combinations(enumerate(masks, 1), 2):
            expect_unrelated(first, second, f"call {other}, against call {one}")
    with model.scenario("dropout, 3 calls after the same seed again"):
        for number, (first, second) in enumerate(zip(masks, masks_after(1), strict=True), 1):
            changed = np.count_nonzero(first != second)
            expect(not changed, f"call {number}", "the same mask as before", f"{changed} places differ")
    with model.scenario("dropout, after another seed"):
        expect_unrelated(masks[0], masks_after(2)[0], "the first call, against the first seed's")


@clause(
    "modes.fresh-randomness",
    Level.CORE,
    source="paddle.seed and paddle.nn.Dropout under to_static; JAX's notes on random numbers under jit",
    cost="Dropout removes the same units at every step, or a seeded run cannot be reproduced.",
    cure="Draw the key from the framework's RNG at each run. Do not freeze the mask or key into the graph, "
    "or give the graph its own RNG.",
)
def fresh_randomness(graph: GraphPart) -> None:
    """Captured dropout draws a new mask at each call, and the same seed reproduces the masks.

    The backward pass must use its own call's mask, and a different seed must give a different mask. The masks
    need not match eager mode's.
    """
    run_in_both_modes(graph, GraphPlan(net=_WIDE, dropout=DROPOUT), _dropout_masks)
