"""Adam follows 20 steps recorded from Paddle 3.3.1, from their start and from Paddle's state at step 3."""

import json
from pathlib import Path

import numpy as np
import pytest

import trainref
from trainref import nn

TOLERANCES = {"float32": 5e-6, "float64": 1e-12}


class Run:
    def __init__(self, dtype, start="initial"):
        self.dtype = dtype
        self.record = json.loads(
            (Path(__file__).parent / "fixtures" / f"trajectory_{dtype}.json").read_text()
        )
        self.model = nn.Sequential(("fc1", nn.Linear(4, 5)), ("tanh", nn.Tanh()), ("fc2", nn.Linear(5, 3)))
        self.model.astype(dtype).set_state_dict(self.arrays(start))
        self.optimizer = trainref.optimizer.Adam(parameters=self.model.parameters(), **self.record["adam"])

    def arrays(self, section):
        return {key: np.array(value, self.dtype) for key, value in self.record[section].items()}

    def step(self):
        x, y = (trainref.to_tensor(self.record[name], self.dtype) for name in "xy")
        self.optimizer.clear_grad()
        loss = nn.MSELoss()(self.model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def assert_close(self, found, expected):
        np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCES[self.dtype])

    def assert_ends_like_paddle(self):
        saved = self.optimizer.state_dict()["parameters"]
        for name, paddles in zip(saved, ["0.w", "0.b", "1.w", "1.b"], strict=True):
            self.assert_close(self.model.state_dict()[name], self.record["final"][name])
            for slot in ("moment1", "moment2", "beta1_power", "beta2_power"):
                key = f"linear_{paddles}_0_{slot.replace('power', 'pow_acc')}_0"
                self.assert_close(saved[name][slot], self.record["final_optimizer"][key])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_follows_paddle(dtype):
    run = Run(dtype)
    losses = [run.step()]
    for name, parameter in run.model.named_parameters():
        run.assert_close(parameter.grad, run.record["first_gradients"][name])
    losses += [run.step() for _ in range(19)]
    run.assert_close(losses, run.record["losses"])
    run.assert_ends_like_paddle()


@pytest.mark.parametrize("convert", [np.asarray, trainref.to_tensor])
def test_goes_on_from_paddles_moments(convert):
    run = Run("float32", start="after_3_steps")
    run.optimizer.set_state_dict(
        {key: convert(a) for key, a in run.arrays("optimizer_after_3_steps").items()}
    )
    run.assert_close([run.step() for _ in range(17)], run.record["losses"][3:])
    run.assert_ends_like_paddle()


def test_paddles_state_has_no_moments_for_frozen_parameters():
    run = Run("float32")
    state = {key: a for key, a in run.arrays("final_optimizer").items() if key.startswith("linear_1")}
    with pytest.raises(ValueError, match="moments for 2 parameters, but the optimizer trains 4"):
        run.optimizer.set_state_dict(state)
    run.model.fc1.weight.trainable = run.model.fc1.bias.trainable = False
    run.optimizer.set_state_dict(state)
    moment = run.optimizer.state_dict()["parameters"]["fc2.bias"]["moment1"]
    np.testing.assert_array_equal(moment, state["linear_1.b_0_moment1_0"])


def test_paddles_state_is_refused_where_it_does_not_fit():
    run = Run("float32")
    state = run.arrays("final_optimizer")
    with pytest.raises(ValueError, match=r"fc1.weight: moment1: found shape \[3\]"):
        run.optimizer.set_state_dict(dict(reversed(state.items())))
    with pytest.raises(ValueError, match="velocity"):
        run.optimizer.set_state_dict({"linear_0.w_0_velocity_0": np.ones(1)})
    with pytest.raises(ValueError, match="not from SGD"):
        trainref.optimizer.SGD(0.1, run.model.parameters()).set_state_dict(state)
