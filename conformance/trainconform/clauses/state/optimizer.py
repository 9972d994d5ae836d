"""An optimizer's state, carried to a new optimizer in the same process or another."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainconform.backend import Arrays, Net, NotRun, StatePart
from trainconform.clause import Level, clause
from trainconform.clauses.state.models import LEARNING_RATE, ModelHandle
from trainconform.harness.expect import expect, expect_same_bits, require, same_bits
from trainconform.harness.notices import Notices, news
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import (
    as_control,
    attempt,
    describe,
    messages_of,
    note,
    scenario,
    under_test,
)
from trainconform.scenarios.both_modes import Mode, in_both_modes

_BEFORE, _AFTER = range(3), range(3, 6)
_ORDER = ("encoder", "decoder")


def _file(state: StatePart, name: str) -> str:
    return str(Path(f"{name}{state.suffixes[0]}").absolute())


def _train_and_save(state: StatePart, net: Net, mode: Mode = Mode.EAGER) -> Arrays:
    """Saves after 3 steps, and returns the weights after 3 more."""
    model = ModelHandle(state, net, mode)
    optimizer = model.optimizer()
    model.train(optimizer, _BEFORE)
    state.save(model.state(), _file(state, "model"))
    state.save(state.get_optimizer_state(optimizer), _file(state, "optimizer"))
    # A control: loading the file works, so a later failure comes from the new optimizer.
    state.load(_file(state, "optimizer"))
    model.train(optimizer, _AFTER)
    return model.read()


def _resume(state: StatePart, with_optimizer_state: bool, mode: Mode = Mode.EAGER) -> Arrays:
    model = ModelHandle(state, Net(seed=1), mode)
    model.load(state.load(_file(state, "model")))
    optimizer = model.optimizer()
    with under_test("loading the optimizer's state and taking a step" if with_optimizer_state else ""):
        if with_optimizer_state:
            state.set_optimizer_state(optimizer, state.load(_file(state, "optimizer")))
        model.train(optimizer, _AFTER)
    return model.read()


def _in_one_process(state: StatePart, mode: Mode) -> tuple[Arrays, Arrays]:
    expected = _train_and_save(state, Net(), mode)
    return _resume(state, True, mode), expected


@clause(
    "state.optimizer-round-trip",
    Level.CORE,
    source="Paddle, Optimizer.set_state_dict",
    cost="A resumed run takes different steps, or crashes on its first.",
    cure="Key the state by position or by the model's own names, not by a process-wide counter, and save "
    "the step count.",
)
@in_both_modes
def optimizer_round_trip(state: Remote[StatePart], mode: Mode) -> None:
    """An optimizer restored on a new model, in the same process or another, takes the same next steps.

    After 3 Adam steps, the model and optimizer states are saved to files and loaded. The next 3 steps must be
    bit-identical. As controls, two uninterrupted runs must agree, and dropping the optimizer state must
    change the result. A captured model runs before it is loaded.
    """
    expected = state.call(_train_and_save, Net(), mode)
    if not same_bits(state.call(_train_and_save, Net(), mode), expected):
        raise NotRun("two uninterrupted runs give different weights, so nothing can be compared bit for bit")
    require(
        not same_bits(state.call(_resume, False, mode), expected),
        "optimizer() must give Adam, but dropping its state changes nothing",
    )
    with scenario("3 steps; a new model and optimizer in a new process; 3 more"):
        expect_same_bits(state.call(_resume, True, mode), expected, "weights after 6 steps")
    with scenario("3 steps; a second model and optimizer in the same process; 3 more"):
        expect_same_bits(*state.call(_in_one_process, mode), "weights after 6 steps")


def _load_into(state: StatePart, net: Net) -> tuple[str, str]:
    """Returns the exception text and the output of the load and the next steps."""
    model = ModelHandle(state, net)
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
    cost="Some layers' moments silently restart from zero.",
    cure="Compare the saved parameters with the optimizer's before loading.",
)
def optimizer_mismatch_reported(state: Remote[StatePart]) -> None:
    """Loading an optimizer state that lacks some parameters raises or warns.

    In a new process, the state for a two-layer model is loaded into the optimizer of a three-layer model.
    """
    state.call(_train_and_save, Net())
    with as_control("a state that fits does not load", see="state.optimizer-round-trip"):
        state.call(_resume, True)
        _, usual_output = state.call(_load_into, Net())
    with scenario("the saved state lacks the last layer"):
        raised, output = state.call(_load_into, Net(sizes=(4, 5, 3, 3)))
        reported = raised or news(output, usual_output)
        expect(
            reported, "the load and the steps after it", "an exception or a warning", "they pass in silence"
        )


def _two_models(state: StatePart, built: Sequence[str], first_seed: int) -> dict[str, ModelHandle]:
    return {name: ModelHandle(state, Net(seed=first_seed + _ORDER.index(name))) for name in built}


def _joint_optimizer(state: StatePart, models: Mapping[str, ModelHandle], listed: Sequence[str]) -> Any:
    return state.joint_optimizer({name: models[name].native for name in listed}, LEARNING_RATE)


def _train_both(models: Mapping[str, ModelHandle], optimizer: Any, steps: range) -> Arrays:
    for step in steps:
        for name in _ORDER:
            models[name].train(optimizer, range(step, step + 1))
    return {f"{name}.{key}": value for name in _ORDER for key, value in models[name].read().items()}


def _train_both_and_save(state: StatePart) -> None:
    models = _two_models(state, _ORDER, 0)
    optimizer = _joint_optimizer(state, models, _ORDER)
    _train_both(models, optimizer, _BEFORE)
    for name, model in models.items():
        state.save(model.state(), _file(state, name))
    state.save(state.get_optimizer_state(optimizer), _file(state, "optimizer"))


def _resume_both(
    state: StatePart, built: Sequence[str], listed: Sequence[str], with_optimizer_state: bool = True
) -> Arrays | str:
    """Returns the final weights, or the exception from the load or the first step."""
    models = _two_models(state, built, 2)
    for name, model in models.items():
        model.load(state.load(_file(state, name)))
    optimizer, saved = _joint_optimizer(state, models, listed), state.load(_file(state, "optimizer"))

    def load_and_step() -> None:
        if with_optimizer_state:
            state.set_optimizer_state(optimizer, saved)
        _train_both(models, optimizer, _AFTER[:1])

    with under_test("loading the optimizer's state and taking steps" if with_optimizer_state else ""):
        _, error = attempt(load_and_step)
        return describe(error) if error else _train_both(models, optimizer, _AFTER[1:])


@clause(
    "state.moments-follow-parameters",
    Level.STRICT,
    source="Paddle, Optimizer.set_state_dict",
    cost="After a harmless edit of the script, a resumed run updates each model with the other's moments.",
    cure="Match state by user-given names, or save enough to identify each parameter. Do not match by "
    "position or construction order.",
)
def moments_follow_parameters(state: Remote[StatePart]) -> None:
    """If the parameters are listed in a different order, each still gets its own moments, or the load raises.

    One Adam trains two models of the same shape for 3 steps. A new process loads both, and loads the
    optimizer state into an Adam that lists them in reverse. The next 3 steps must be bit-identical to those
    in the original order, or the load or the first step must raise; a warning is not enough. The controls are
    those of state.optimizer-round-trip.
    """
    state.call(_train_both_and_save)
    with as_control("the state does not load in the same order", see="state.optimizer-round-trip"):
        expected, again = (state.call(_resume_both, _ORDER, _ORDER) for _ in range(2))
    if isinstance(expected, str):
        raise NotRun(
            f"the state does not load in the same order ({expected}); see state.optimizer-round-trip"
        )
    if isinstance(again, str) or not same_bits(again, expected):
        raise NotRun("two uninterrupted runs give different weights, so nothing can be compared bit for bit")
    without_state = state.call(_resume_both, _ORDER, _ORDER, False)
    if not isinstance(without_state, str) and same_bits(without_state, expected):
        raise NotRun("loading the optimizer's state makes no difference; see state.optimizer-round-trip")
    for how, built in [
        ("built in the same order, and listed in the other", _ORDER),
        ("built and listed in the other order", _ORDER[::-1]),
    ]:
        with scenario(f"two models in one optimizer; on resume, {how}"):
            found = state.call(_resume_both, built, _ORDER[::-1])
            if isinstance(found, str):
                note(f"{how}: refused with {found}")
            else:
                expect_same_bits(found, expected, "weights after 6 steps")
