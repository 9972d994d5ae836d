"""torch's state dicts, `torch.save` and `torch.load`, and `Tensor.fill_`."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from trainconform.adapters.torch.capturing import SETTINGS, compiled
from trainconform.adapters.torch.device import DTYPES, OnDevice, stay_on_loopback
from trainconform.backend import Array, Arrays, Net, StatePart, TensorPart
from trainconform.pytorch import build_model, read_weights


class _Squares(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, entries: Any) -> None:
        super().__init__()
        self.entries = entries

    def forward(self) -> Any:
        return torch.stack([entry.square().sum() for entry in self.entries]).sum()


class EagerState(OnDevice, StatePart):
    """Models and optimizers in eager mode. This is also the base for frameworks built on torch."""

    dtypes = DTYPES
    suffixes = (".pt",)

    def build(self, net: Net) -> Any:
        return build_model(net, self._device)

    def read(self, model: Any) -> Arrays:
        return read_weights(model, self._device)

    def get_state(self, model: Any) -> Any:
        return model.state_dict()

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        return model.load_state_dict(state)

    def overwrite(self, tensor: Any, array: Array) -> None:
        tensor.detach().copy_(self.tensor(array))

    def save(self, state: Any, path: str) -> None:
        torch.save(state, path)

    def load(self, path: str) -> Any:
        return torch.load(path, weights_only=True)

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        return torch.optim.Adam(model.parameters(), learning_rate)

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        parameters = [each for model in models.values() for each in model.parameters()]
        return torch.optim.Adam(parameters, learning_rate)

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        nn.functional.mse_loss(model(self.tensor(inputs)), self.tensor(targets)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return optimizer.state_dict()

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        return optimizer.load_state_dict(state)

    def outputs(self, model: Any, inputs: Array, training: bool) -> Array:
        outputs = model.train(training)(self.tensor(inputs))
        model.train()
        return self.array(outputs)

    def wrap(self, model: Any) -> Any:
        if not distributed.is_initialized():
            stay_on_loopback()
            distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        return nn.parallel.DistributedDataParallel(model)


class State(EagerState):
    """Adds half precision, graph mode and parameter lists."""

    def build_half(self, net: Net, dtype: str) -> Any:
        return self.build(net).to(getattr(torch, dtype))

    def capture(self, model: Any) -> Any:
        return compiled(model)

    def parameter(self, array: Array) -> Any:
        return nn.Parameter(self.tensor(array))

    def parameter_list(self, parameters: Sequence[Any]) -> Any:
        return nn.ParameterList(parameters)

    def square_gradients(self, parameter_list: Any) -> list[Array | None]:
        return self._gradients_of(_Squares(parameter_list))

    def captured_square_gradients(self, parameter_list: Any) -> list[Array | None]:
        return self._gradients_of(compiled(_Squares(parameter_list)))

    def _gradients_of(self, module: Any) -> list[Array | None]:
        module().backward()
        return [None if each.grad is None else self.array(each.grad) for each in module.parameters()]


class _CustomSequential(nn.Sequential):  # type: ignore[misc, unused-ignore]
    """`Module.compile()` skips torch's built-in modules, so it needs a user-defined `forward`."""

    def forward(self, values: Any) -> Any:
        for layer in self:
            values = layer(values)
        return values


class StateCompiledInPlace(State):
    def build(self, net: Net) -> Any:
        return _CustomSequential(OrderedDict(super().build(net).named_children()))

    def capture(self, model: Any) -> Any:
        model.compile(**SETTINGS)
        return model


class StateKeyedByName(State):
    """`torch.distributed.checkpoint` keys an optimizer's state by the parameters' names in one module."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._modules: dict[Any, Any] = {}

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        optimizer = super().optimizer(model, learning_rate)
        self._modules[optimizer] = model
        return optimizer

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        return self.optimizer(nn.ModuleDict(models), learning_rate)

    def get_optimizer_state(self, optimizer: Any) -> Any:
        return get_optimizer_state_dict(self._modules[optimizer], optimizer)

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        return set_optimizer_state_dict(self._modules[optimizer], optimizer, state)


class Tensors(OnDevice, TensorPart):
    dtypes = DTYPES

    def fill(self, tensor: Any, value: bool | int | float) -> None:
        tensor.fill_(value)

    def view(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        return tensor[index]
