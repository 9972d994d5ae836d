"""A model in graph mode does what it does in eager mode, which is the control."""

from itertools import combinations

import numpy as np

from trainconform.backend import Array, Arrays, GraphPart, GraphPlan, Unsupported
from trainconform.clause import Level, clause
from trainconform.harness.expect import expect, expect_equal, expect_same_bits
from trainconform.harness.verdict import scenario
from trainconform.scenarios.graphs.driver import (
    DROPOUT,
    WIDE,
    ModelDriver,
    ModelMode,
    in_both_modes,
    run_control,
    run_trial,
    unless_any_graph_fails,
    with_batch_norm,
    with_dropout,
)
from trainconform.scenarios.graphs.values import (
    batch,
    expect_all_close,
    expect_close,
    gradients_of,
    outputs_of,
)

_STEPS, _RATE = 5, 0.1


def _calls(model: ModelDriver, label: str) -> None:
    weights = model.plan.net.weights()
    for number in range(2):
        inputs, targets = batch(model.plan, number)
        with model.trying(f"{label}, batch {number + 1}"):
            expect_close(model.forward(inputs), outputs_of(model.plan, weights, inputs), "the outputs")
            _, gradients = model.gradients(inputs, targets)
            expect_all_close(gradients, gradients_of(model.plan, weights, inputs, targets), "the gradients")


def _training(model: ModelDriver, label: str) -> None:
    weights = model.plan.net.weights()
    for step in range(1, _STEPS + 1):
        inputs, targets = batch(model.plan, step)
        gradients = gradients_of(model.plan, weights, inputs, targets)
        weights = {name: value - _RATE * gradients[name] for name, value in weights.items()}
        with model.trying(f"{label}, trained by SGD"):
            model.step(inputs, targets, _RATE)
            expect_all_close(model.read(), weights, f"the weights after step {step}")
    model.require_mode()


def _whole_run(model: ModelDriver) -> None:
    _calls(model, "an MLP")
    _training(model, "an MLP")
    inputs, _ = batch(model.plan, 0, rows=5)
    with model.trying("an MLP, on a shorter batch than before"):
        expect_close(model.forward(inputs), outputs_of(model.plan, model.read(), inputs), "the outputs")


@clause(
    "modes.same-results",
    Level.CORE,
    source="Paddle's tests that run once in each mode; paddle.jit.to_static; torch.compile",
    cost="A model that was debugged eagerly computes or learns something else once it is captured.",
    cure="The capture keeps a value or a size of its first call, or its backward program differs. Build both "
    "modes from the same operator definitions.",
)
def same_results(graph: GraphPart) -> None:
    """Eager and graph mode give the same outputs, gradients and training run.

    An MLP gets two batches, 5 steps of SGD and a shorter batch. Each mode must come within 5e-5 of the
    suite's float64 values, as a share of each array's largest. Here and in the other `modes` clauses, a graph
    mode that still runs the model's Python after 10 equal calls is `not-run`.
    """
    run_control(graph, GraphPlan(), _whole_run)
    run_trial(graph, GraphPlan(), ModelMode.GRAPH, _whole_run)


def _mask_in(found: Array, before_dropout: Array) -> Array:
    """What dropout multiplied by. The outputs must be right for that mask, whichever it is."""
    expect_equal(found.shape, before_dropout.shape, "the shape of the outputs")
    mask: Array = (found != 0) / (1 - DROPOUT)
    dropped = float(np.mean(mask == 0))
    # Nearly 8 standard deviations.
    expect(abs(dropped - DROPOUT) < 0.15, "the outputs dropped", f"about {DROPOUT:.0%}", f"{dropped:.0%}")
    expect_close(found, before_dropout * mask, "the outputs that dropout keeps")
    return mask


def _switching(model: ModelDriver) -> dict[str, Arrays]:
    """The model's values after each call in training, by scenario."""
    history, after_training = [], {}
    for number, training in enumerate((True, False, True, False)):
        history.append("train" if training else "eval")
        words = f"one call each in {', '.join(history)}"
        inputs, before = batch(model.plan, number)[0], model.read()
        due = outputs_of(model.plan, before, inputs, training)
        with model.trying(words):
            model.set_training(training)
            found = model.forward(inputs)
            if training and model.plan.dropout:
                _mask_in(found, due)
            else:
                expect_close(found, due, f"the outputs in {history[-1]}")
            if training:
                after_training[words] = model.read()
            else:
                expect_same_bits(model.read(), before, "the model's values after a call in eval")
    # Each of the two may have fallen back to eager mode.
    model.require_mode()
    with model.trying("back in train"):
        model.set_training(True)
        model.forward(inputs)
    return after_training


@clause(
    "modes.train-eval",
    Level.CORE,
    source="Paddle, test_train_eval; Layer.train and Layer.eval",
    cost="Validation runs with dropout, or training goes on without it and with frozen statistics.",
    cure="The training flag was read once, at the capture. Make it part of what selects the program, and "
    "keep the updates of buffers in the program.",
)
def train_eval(graph: GraphPart) -> None:
    """After capture, a model that is switched between training and evaluation behaves as in eager mode.

    A model with dropout and batch normalization is called in train, eval, train and eval. In train it drops
    outputs, by any mask, uses the batch's statistics and moves the running ones as eager mode does. In eval
    it drops nothing, uses the running statistics and changes nothing.
    """
    plan = with_batch_norm(graph, with_dropout(graph, GraphPlan(net=WIDE)))
    if not (plan.dropout or plan.net.batch_norm):
        raise Unsupported("the adapter has neither dropout nor batch normalization")
    eager, captured = in_both_modes(graph, plan, _switching)
    for words, due in eager.items():
        with scenario(f"{ModelMode.GRAPH}: {words}"):
            expect_all_close(captured[words], due, "the model's values, against eager mode's")


def _like_the_built_in(model: ModelDriver) -> None:
    label = "the built-in tanh" if model.plan.custom_gradient is None else "a user's tanh"
    _calls(model, label)
    _training(model, label)
    inputs, _ = batch(model.plan, 0)
    with model.trying(f"{label}, evaluated after training"):
        model.evaluate()
        expect_close(model.forward(inputs), outputs_of(model.plan, model.read(), inputs), "the outputs")


@clause(
    "modes.custom-op",
    Level.CORE,
    source="Paddle, the custom ReLU's test_dynamic and test_train_eval; PyLayer; torch.autograd.Function",
    cost="A straight-through or clipped gradient is silently replaced, and the model learns something else.",
    cure="The capture looked into the operator's forward code and differentiated that. Record the operator "
    "as one step, with its rule.",
)
def custom_op(graph: GraphPart) -> None:
    """In both modes a user's operator equals the built-in one, and its own gradient rule is the one used.

    A user's tanh must give the built-in's outputs, gradients, 5 steps of SGD and evaluation. Then its rule
    halves the gradient, which no differentiation of its forward code would do.
    """
    run_control(graph, GraphPlan(), _like_the_built_in)

    def try_both_rules(mode: ModelMode) -> None:
        run_trial(graph, GraphPlan(custom_gradient=1.0), mode, _like_the_built_in)
        label = "a user's tanh whose rule halves the gradient"
        run_trial(graph, GraphPlan(custom_gradient=0.5), mode, lambda model: _calls(model, label))

    try_both_rules(ModelMode.EAGER)
    with unless_any_graph_fails(graph, _like_the_built_in):
        try_both_rules(ModelMode.GRAPH)


def _drawing(model: ModelDriver) -> None:
    weights, (inputs, targets) = model.plan.net.weights(), batch(model.plan, 0)
    before_dropout = outputs_of(model.plan, weights, inputs)

    def masks_after(seed: int) -> list[Array]:
        with model.doing("seeding"):
            model.part.seed(seed)
        return [_mask_in(model.forward(inputs), before_dropout) for _ in range(3)]

    def expect_unrelated(first: Array, second: Array, subject: str) -> None:
        # Independent masks agree in 62.5% of places, give or take 2.1.
        alike = float(np.mean(first == second))
        expect(alike < 0.8, subject, "another mask", f"the masks agree in {alike:.0%} of places")

    # A capture may draw numbers of its own, so no seed is set until the model is warm.
    with model.trying("dropout, with a backward pass"):
        for _ in range(2):
            outputs, gradients = model.gradients(inputs, targets)
            due = gradients_of(model.plan, weights, inputs, targets, _mask_in(outputs, before_dropout))
            expect_all_close(gradients, due, "the gradients for the mask that the outputs show")
        model.forward(inputs)
    model.require_mode()
    with model.trying("dropout, 3 calls on the same inputs"):
        masks = masks_after(1)
        for (one, first), (other, second) in combinations(enumerate(masks, 1), 2):
            expect_unrelated(first, second, f"call {other}, against call {one}")
    with model.trying("dropout, 3 calls after the same seed again"):
        for number, (first, second) in enumerate(zip(masks, masks_after(1), strict=True), 1):
            changed = np.count_nonzero(first != second)
            expect(not changed, f"call {number}", "the same mask as before", f"{changed} places differ")
    with model.trying("dropout, after another seed"):
        expect_unrelated(masks[0], masks_after(2)[0], "the first call, against the first seed's")


@clause(
    "modes.fresh-randomness",
    Level.CORE,
    source="paddle.seed and paddle.nn.Dropout under to_static; JAX's notes on random numbers under jit",
    cost="Dropout removes the same units at every step, or a seeded run cannot be repeated.",
    cure="The mask or its key became a constant of the program, or comes from a generator of the program's "
    "own. Draw the key at each run, from the framework's generator.",
)
def fresh_randomness(graph: GraphPart) -> None:
    """Captured dropout draws a new mask at each call, and the same masks again after the same seed.

    The backward pass must use its own call's mask, and another seed must give another. Graph mode need not
    draw the masks that eager mode draws.
    """
    in_both_modes(graph, GraphPlan(net=WIDE, dropout=DROPOUT), _drawing)
