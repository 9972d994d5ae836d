"""The state of a model inside something else: a data-parallel wrapper, or a captured graph."""

from itertools import permutations

from trainconform.backend import Net, StatePart
from trainconform.clause import Level, clause
from trainconform.clauses.state.models import ModelHandle, loadable_model, state_of, tensors_of, values_of
from trainconform.harness.expect import expect_equal, expect_same_bits
from trainconform.harness.verdict import scenario, under_test
from trainconform.scenarios.both_modes import Mode, in_both_modes


@clause(
    "state.wrapper-round-trip",
    Level.CORE,
    source="Paddle, TestDataParallelStateDict",
    cost="A checkpoint saved under data parallelism loads nothing, often silently.",
    cure="If the wrapper adds a key prefix when saving, it must expect that prefix when loading.",
)
@in_both_modes
def wrapper_round_trip(state: StatePart, mode: Mode) -> None:
    """A data-parallel wrapper's state dict has the inner model's values, and loads into another wrapper.

    Runs in one process. The keys may differ from the inner model's.
    """
    model = loadable_model(state, mode)
    other = model.with_other_weights()
    wrapper, other_wrapper = state.wrap(model.native), state.wrap(other.native)
    with scenario("two dense layers in a data-parallel wrapper"), under_test("reading and loading the state"):
        saved = values_of(state, state_of(state, wrapper))
        held = {value.tobytes() for value in saved.values()}
        absent = [
            key for key, value in values_of(state, model.state()).items() if value.tobytes() not in held
        ]
        expect_equal(absent, [], "inner tensors whose values the wrapper's state lacks")
        state.set_state(other_wrapper, tensors_of(state, saved))
        other.expect_same_as(model, "the inner model's weights")


@clause(
    "state.wrapper-keys",
    Level.PADDLE,
    source="Paddle, TestDataParallelStateDict",
    cost="Weights saved under data parallelism do not load into the unwrapped model.",
    cure="Forward `state_dict` to the inner layer, with no prefix.",
)
@in_both_modes
def wrapper_keys(state: StatePart, mode: Mode) -> None:
    """A data-parallel wrapper's state dict has the inner layer's keys."""
    model = ModelHandle(state, Net(), mode)
    with scenario("two dense layers in a data-parallel wrapper"):
        expect_equal(
            list(state_of(state, state.wrap(model.native))), list(model.state()), "the wrapper's keys"
        )


@clause(
    "state.crosses-modes",
    Level.STRICT,
    source="torch, torch.compile",
    cost="Weights trained in graph mode do not load for eager inference, or vice versa.",
    cure="Forward the state dict to the wrapped model, so that the wrapper's name stays out of the keys.",
)
def crosses_modes(state: StatePart) -> None:
    """A captured model's state dict loads into an eager model, and vice versa.

    The captured model runs before the load, and must then use the loaded weights.
    """
    for mode in Mode:
        loadable_model(state, mode)
    for saved_in, loaded_in in permutations([Mode.GRAPH, Mode.EAGER]):
        source, target = ModelHandle(state, Net(), saved_in), ModelHandle(state, Net(seed=1), loaded_in)
        with scenario(f"two dense layers; saved in {saved_in} mode, and loaded in {loaded_in} mode"):
            with under_test("loading the state"):
                target.load(source.state())
            expect_same_bits(target.read(), source.read(), "weights after the load")
            target.expect_outputs(source.outputs(), "outputs after the load")
