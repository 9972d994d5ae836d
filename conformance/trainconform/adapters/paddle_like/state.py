"""State dicts, files, optimizers and parameter lists."""

from abc import ABC
from collections.abc import Mapping, Sequence
from typing import Any

from trainconform.adapters.paddle_like.model import build_model, read_model
from trainconform.backend import (
    Array,
    Arrays,
    Net,
    StatePart,
    TensorPart,
)


class BaseState(StatePart):
    api: Any

    def build(self, net: Net) -> Any:
        return build_model(self.api, net)

    def read(self, model: Any) -> Arrays:
        return read_model(model)

    def get_state(self, model: Any) -> Any:
        return model.state_dict()

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        return model.set_state_dict(state)

    def tensor(self, array: Array) -> Any:
        return self.api.to_tensor(array)

    def array(self, tensor: Any) -> Any:
        return tensor.numpy()

    def overwrite(self, tensor: Any, array: Array) -> None:
        tensor.value().get_tensor().set(array, self.place_of(tensor))

    def place_of(self, tensor: Any) -> Any:
        return tensor.place

    def save(self, state: Any, path: str) -> None:
        self.api.save(state, path)

    def load(self, path: str) -> Any:
        return self.api.load(path)

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        return self.api.optimizer.Adam(learning_rate, parameters=model.parameters())

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        parameters = [each for model in models.values() for each in model.parameters()]
        return self.api.optimizer.Adam(learning_rate, parameters=parameters)

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        self.api.nn.functional.mse_loss(model(self.tensor(inputs)), self.tensor(targets)).backward()
        optimizer.step()
        optimizer.clear_grad()

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return optimizer.state_dict()

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        return optimizer.set_state_dict(state)

    def outputs(self, model: Any, inputs: Array, training: bool) -> Any:
        if not training:
            model.eval()
        outputs = model(self.tensor(inputs))
        model.train()
        return outputs.numpy()

    def wrap(self, model: Any) -> Any:
        self.api.distributed.init_parallel_env()
        return self.api.DataParallel(model)

    def parameter(self, array: Array) -> Any:
        parameter = self.api.nn.Layer().create_parameter(list(array.shape), dtype=array.dtype.name)
        parameter.set_value(array)
        return parameter

    def parameter_list(self, parameters: Sequence[Any]) -> Any:
        return self.api.nn.ParameterList(parameters)

    def square_gradients(self, parameter_list: Any) -> list[Array]:
        return gradients_of(self.squares(parameter_list))

    def captured_square_gradients(self, parameter_list: Any) -> list[Array]:
        return gradients_of(self.capture(self.squares(parameter_list)))

    def squares(self, parameter_list: Any) -> Any:
        class Squares(self.api.nn.Layer):  # type: ignore[name-defined, misc]
            def forward(self) -> Any:
                total = 0
                for entry in self.entries:
                    total = total + (entry * entry).sum()
                return total

        squares = Squares()
        squares.entries = parameter_list
        return squares


def gradients_of(layer: Any) -> list[Array]:
    layer().backward()
    return [entry.grad.numpy() for entry in layer.parameters() if entry.grad is not None]


class BaseTensors(TensorPart, ABC):
    def fill(self, tensor: Any, value: bool | int | float) -> None:
        tensor.fill_(value)

    def view(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        return tensor[index]
