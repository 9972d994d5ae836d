"""What a captured model must read anew at each call: its weights, and the grad mode."""

from dataclasses import replace

from trainconform.backend import GraphPart, GraphPlan, Unsupported
from trainconform.clause import Level, clause
from trainconform.clauses.modes.trials import run_in_both_modes
from trainconform.harness.expect import expect
from trainconform.harness.verdict import as_control, note
from trainconform.scenarios import mlp
from trainconform.scenarios.graphs.driver import ModelDriver, with_batch_norm
from trainconform.scenarios.graphs.exports import export_and_load
from trainconform.scenarios.graphs.values import batch, expect_close


def _call_under_no_grad(model: ModelDriver, label: str) -> None:
    inputs, _ = batch(model.plan, 0)
    with model.scenario(label):
        tensor, found = model.call(inputs, no_grad=True)
        expect_close(found, mlp.outputs(model.plan.net, model.plan.net.weights(), inputs), "the outputs")
        recorded = model.backward_reaches_weights(tensor, may_refuse=True)
        expect(
            not recorded, "backward from those outputs", "an error, or no gradient", "weights get gradients"
        )


def _in_and_out_of_no_grad(model: ModelDriver) -> None:
    _call_under_no_grad(model, "in training, the first call is under no-grad")
    with model.scenario("a plain call follows one under no-grad"):
        tensor, _ = model.call(batch(model.plan, 1)[0])
        recorded = model.backward_reaches_weights(tensor, may_refuse=False)
        expect(recorded, "backward from its outputs", "weights get gradients", "none does")
    _call_under_no_grad(model, "in training, a call under no-grad follows a plain one")


@clause(
    "modes.no-grad",
    Level.CORE,
    source="Paddle, test_when_train_with_no_grad",
    cost="A frozen teacher is trained or keeps every activation, or a model stops learning after validation.",
    cure="Check the grad mode at each call. Do not fix it at capture, or confuse it with the training flag.",
)
def no_grad(graph: GraphPart) -> None:
    """A captured or loaded model runs in training mode under no-grad without recording gradients.

    No-grad calls come before and after a normal call, which must record. They must use batch statistics.
    Backward from their outputs must raise or reach no weight; flags such as `requires_grad` are not checked.
    """
    run_in_both_modes(graph, with_batch_norm(graph, GraphPlan()), _in_and_out_of_no_grad)
    try:
        with as_control("even a simple model cannot be exported and loaded", see="graph.export-round-trip"):
            loaded = export_and_load(graph, GraphPlan(), "plain")
    except Unsupported as reason:
        note(f"no loaded model was tried: {reason}")
        return
    label = "under no-grad, in training"
    try:
        with loaded.scenario("it is switched to training"):
            loaded.set_training(True)
    except Unsupported as reason:
        label = "under no-grad"
        note(f"the loaded model was tried as it was exported: {reason}")
    _call_under_no_grad(loaded, label)


def _changing_state(model: ModelDriver) -> None:
    plan, part = model.plan, model.part
    inputs, _ = batch(plan, 0)
    values = model.read()

    def expect_in_use() -> None:
        model.expect_outputs(inputs, values, training=False)

    def load() -> None:
        source = ModelDriver.build(part, replace(plan, net=replace(plan.net, seed=1)))
        source.forward(inputs)  # which moves its running statistics
        with model.scenario("another model's state is loaded after the first calls"):
            with model.under_test("the load"):
                part.load_state(model.native, source.native)
            values.update(source.read())
            expect_in_use()

    def edit() -> None:
        for name, value in replace(plan.net, seed=2).weights().items():
            with model.scenario(f"{name} is written in place after the first calls"):
                with model.under_test("the write"):
                    part.assign(model.native, name, value.copy())
                values[name] = value
                expect_in_use()

    with model.scenario("in evaluation, before any change"):
        model.evaluate()
        expect_in_use()
    # Warm up, so that the changes meet a compiled graph.
    model.require_mode()
    lacking = []
    for change in (load, edit):
        try:
            change()
        except Unsupported as reason:
            lacking.append(reason)
    for each in lacking:
        note(f"not tried: {each}")
    if len(lacking) == 2:
        raise lacking[0]


@clause(
    "modes.sees-new-state",
    Level.CORE,
    source="Paddle, Layer.set_state_dict and Tensor.set_value on a to_static layer",
    cost="A restored or averaged model is evaluated with the weights that it had at capture.",
    cure="Read the live weights and buffers at each run, instead of folding them into constants.",
)
def sees_new_state(graph: GraphPart) -> None:
    """The next call uses weights that were loaded or modified after capture.

    In evaluation mode, where constant folding is most likely, the model loads another model's state dict,
    including running statistics. Then each weight is modified in place.
    """
    run_in_both_modes(graph, with_batch_norm(graph, GraphPlan()), _changing_state)
