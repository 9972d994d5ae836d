"""What a captured model takes from its surroundings at each call: its weights, and the no-grad block."""

from dataclasses import replace

from trainconform.backend import GraphPart, GraphPlan, Unsupported
from trainconform.clause import Level, clause
from trainconform.harness.expect import expect
from trainconform.harness.verdict import as_control, note
from trainconform.scenarios.graphs.driver import ModelDriver, in_both_modes, with_batch_norm
from trainconform.scenarios.graphs.exports import export_and_load
from trainconform.scenarios.graphs.values import batch, expect_close, outputs_of


def _call_under_no_grad(model: ModelDriver, words: str) -> None:
    inputs, _ = batch(model.plan, 0)
    with model.trying(words):
        tensor, found = model.call(inputs, no_grad=True)
        expect_close(found, outputs_of(model.plan, model.plan.net.weights(), inputs), "the outputs")
        recorded = model.backward_reaches_weights(tensor, may_refuse=True)
        expect(
            not recorded, "backward from those outputs", "an error, or no gradient", "weights get gradients"
        )


def _in_and_out_of_no_grad(model: ModelDriver) -> None:
    _call_under_no_grad(model, "in training, the first call is under no-grad")
    with model.trying("a plain call follows one under no-grad"):
        tensor, _ = model.call(batch(model.plan, 1)[0])
        recorded = model.backward_reaches_weights(tensor, may_refuse=False)
        expect(recorded, "backward from its outputs", "weights get gradients", "none does")
    _call_under_no_grad(model, "in training, a call under no-grad follows a plain one")


@clause(
    "modes.no-grad",
    Level.CORE,
    source="Paddle, test_when_train_with_no_grad",
    cost="A frozen teacher is trained or holds every activation, or a model stops learning after validation.",
    cure="Whether to record was decided at the capture, or is taken for the training flag. Ask at each call.",
)
def no_grad(graph: GraphPart) -> None:
    """A captured or loaded model runs in training mode under no-grad, and records nothing.

    Calls under no-grad come before and after a plain one, which must record. They use the batch's statistics.
    Backward from their outputs must raise or reach no weight; a flag on the outputs is not judged.
    """
    in_both_modes(graph, with_batch_norm(graph, GraphPlan()), _in_and_out_of_no_grad)
    try:
        with as_control("a plain model is not exported and loaded", see="graph.export-round-trip"):
            loaded = export_and_load(graph, GraphPlan(), "plain")
    except Unsupported as reason:
        note(f"no loaded model was tried: {reason}")
        return
    words = "under no-grad, in training"
    try:
        with loaded.trying("it is switched to training"):
            loaded.set_training(True)
    except Unsupported as reason:
        words = "under no-grad"
        note(f"the loaded model was tried as it was exported: {reason}")
    _call_under_no_grad(loaded, words)


def _changing_state(model: ModelDriver) -> None:
    plan, part = model.plan, model.part
    inputs, _ = batch(plan, 0)
    values = model.read()

    def expect_in_use() -> None:
        expect_close(model.forward(inputs), outputs_of(plan, values, inputs, training=False), "the outputs")

    def load() -> None:
        source = ModelDriver.build(part, replace(plan, net=replace(plan.net, seed=1)))
        source.forward(inputs)  # which moves its running statistics
        with model.trying("another model's state is loaded after the first calls"):
            with model.doing("the load"):
                part.load_state(model.native, source.native)
            values.update(source.read())
            expect_in_use()

    def edit() -> None:
        for name, value in replace(plan.net, seed=2).weights().items():
            with model.trying(f"{name} is written in place after the first calls"):
                with model.doing("the write"):
                    part.assign(model.native, name, value.copy())
                values[name] = value
                expect_in_use()

    with model.trying("in evaluation, before any change"):
        model.evaluate()
        expect_in_use()
    # So that what follows meets a finished graph, however late the framework compiles.
    model.require_mode()
    lacking = []
    for change in (load, edit):
        try:
            change()
        except Unsupported as reason:
            lacking.append(str(reason))
    if len(lacking) == 2:
        raise Unsupported("; ".join(lacking))
    for each in lacking:
        note(f"not tried: {each}")


@clause(
    "modes.sees-new-state",
    Level.CORE,
    source="Paddle, Layer.set_state_dict and Tensor.set_value on a to_static layer",
    cost="A restored or averaged model is evaluated with the weights that it had at the capture.",
    cure="Weights or buffers were folded into the program as constants. Read the live tensors at each run.",
)
def sees_new_state(graph: GraphPart) -> None:
    """Weights that are loaded or edited after capture are the ones that the next call uses.

    In evaluation, where a compiler is most likely to fold constants, the model gets another's state dict,
    with its running statistics. Then each weight in turn is written in place.
    """
    in_both_modes(graph, with_batch_norm(graph, GraphPlan()), _changing_state)
