"""An optimizer's state, carried to a new optimizer in the same process or another."""

from pathlib import Path

from trainconform.backend import Arrays, Net, NotRun, StatePart
from trainconform.clause import Level, clause
from trainconform.harness.notices import Notices, news
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import as_control, attempt, messages_of, scenario, under_test
from trainconform.scenarios.expect import expect, expect_same_bits, require, same_bits
from trainconform.scenarios.mode_axis import Mode, in_both_modes
from trainconform.scenarios.models import Model

_BEFORE, _AFTER = range(3), range(3, 6)


def _file(state: StatePart, name: str) -> str:
    return str(Path(f"{name}{state.suffixes[0]}").absolute())


def _train_and_save(state: StatePart, net: Net, mode: Mode = Mode.EAGER) -> Arrays:
    """Returns the weights that this optimizer reaches when it goes on."""
    model = Model(state, net, mode)
    optimizer = model.optimizer()
    model.train(optimizer, _BEFORE)
    state.save(model.state(), _file(state, "model"))
    state.save(state.get_optimizer_state(optimizer), _file(state, "optimizer"))
    # A control: these calls work, so what fails later is the move to a new optimizer.
    state.load(_file(state, "optimizer"))
    model.train(optimizer, _AFTER)
    return model.read()


def _go_on(state: StatePart, with_optimizer_state: bool, mode: Mode = Mode.EAGER) -> Arrays:
    model = Model(state, Net(seed=1), mode)
    model.load(state.load(_file(state, "model")))
    optimizer = model.optimizer()
    with under_test("loading the optimizer's state and taking a step" if with_optimizer_state else ""):
        if with_optimizer_state:
            state.set_optimizer_state(optimizer, state.load(_file(state, "optimizer")))
        model.train(optimizer, _AFTER)
    return model.read()


def _in_one_process(state: StatePart, mode: Mode) -> tuple[Arrays, Arrays]:
    due = _train_and_save(state, Net(), mode)
    return _go_on(state, True, mode), due


@clause(
    "state.optimizer-round-trip",
    Level.CORE,
    source="Paddle, Optimizer.set_state_dict",
    cost="A restored run takes other steps, or dies at its first.",
    cure="State is keyed by names from a process-wide counter, or lacks the step count. Key it by position "
    "or by the model's own names.",
)
@in_both_modes
def optimizer_round_trip(state: Remote[StatePart], mode: Mode) -> None:
    """A new optimizer on a new model, in the same process or another, takes the same next steps.

    Adam takes 3 steps; both states go through files; the next 3 steps must give the same bits. First, two
    plain runs must agree, and dropping the optimizer's state must make a difference. A captured model
    has run before it is loaded.
    """
    due = state.call(_train_and_save, Net(), mode)
    if not same_bits(state.call(_train_and_save, Net(), mode), due):
        raise NotRun("two plain runs give different weights, so nothing can be compared bit for bit")
    require(
        not same_bits(state.call(_go_on, False, mode), due), "optimizer() must give Adam, whose state matters"
    )
    with scenario("3 steps; a new model and optimizer in a new process; 3 more"):
        expect_same_bits(state.call(_go_on, True, mode), due, "weights after 6 steps")
    with scenario("3 steps; a second model and optimizer in the same process; 3 more"):
        expect_same_bits(*state.call(_in_one_process, mode), "weights after 6 steps")


def _load_into(state: StatePart, net: Net) -> tuple[str, str]:
    """What the load and the next steps raise, and what they say."""
    model = Model(state, net)
    optimizer, saved = model.optimizer(), state.load(_file(state, "optimizer"))

    def load_and_step() -> None:
        state.set_optimizer_state(optimizer, saved)
        model.train(optimizer, _AFTER)

    notices = Notices()
    with under_test("loading the optimizer's state"):
        _, error = attempt(load_and_step)
    return messages_of(error), notices.text()


@clause(
    "state.optimizer-mismatch-reported",
    Level.STRICT,
    source="Paddle, Optimizer.set_state_dict",
    cost="Some layers' moments start again from zero, and nothing says so.",
    cure="Compare the saved parameters with the optimizer's before loading.",
)
def optimizer_mismatch_reported(state: Remote[StatePart]) -> None:
    """An optimizer's state that lacks some of the parameters is refused, or loaded with a warning.

    The state of a two-layer model goes, in a new process, to the optimizer of one with a third layer.
    """
    state.call(_train_and_save, Net())
    with as_control("a state that fits does not load", see="state.optimizer-round-trip"):
        state.call(_go_on, True)
        _, usually_said = state.call(_load_into, Net())
    with scenario("the saved state lacks the last layer"):
        raised, said = state.call(_load_into, Net(sizes=(4, 5, 3, 3)))
        told = raised or news(said, usually_said)
        expect(told, "the load and the steps after it", "an exception or a warning", "they pass in silence")
