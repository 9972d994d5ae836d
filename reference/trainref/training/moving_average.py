"""The extension that keeps an exponential moving average of the weights."""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import numpy as np

from trainref import arguments
from trainref.device import Array, device_of, is_floating, to_device, xp
from trainref.nn import Layer, Parameter
from trainref.nn import state as layer_state
from trainref.optimizer.state_reader import working_dtype
from trainref.tensor import Tensor, to_tensor
from trainref.tensor.core import tick
from trainref.training.extension import Extension
from trainref.training.trainer import PRIORITY_WRITER, Trainer


class ExponentialMovingAverage(Extension):
    """Averages the parameters of `model`, by default the updater's, after each step that has changed them.

    As in Paddle, the average starts at zero and is divided by 1 - decay ** updates, so the initial weights
    have no part in it. It is float32 for half-precision tensors. With `use_buffers`, float buffers are
    averaged too; otherwise the averaged model has the live ones.
    """

    priority = PRIORITY_WRITER + 100  # before an Evaluator
    name = "moving_average"
    _leaves_updater_alone = True

    def __init__(
        self, decay: float = 0.999, *, model: Layer | None = None, use_buffers: bool = False
    ) -> None:
        arguments.check_type("model", model, Layer | None, "a Layer")
        self.decay = arguments.number("decay", decay, high=1, below=True)
        self._model = self._given_model = model
        self._uses_buffers = arguments.flag("use_buffers", use_buffers)
        self._averages: dict[str, Tensor] = {}
        # What is left of the zero that the average began with. It is kept so that `decay` may change.
        self._decay_power = 1.0
        self._originals: dict[Tensor, Array] | None = None
        self._set_due(False)

    def initialize(self, trainer: Trainer) -> None:
        if self._given_model is None and self._model is not trainer.updater.model:
            self._model, self._averages, self._decay_power = trainer.updater.model, {}, 1.0
        self._was_due = False

    def _after_restore(self, trainer: Trainer) -> None:
        self._set_due(self._was_due)  # loading the weights was no step

    def __call__(self, trainer: Trainer) -> None:
        self._refuse_if_applied("training goes on")
        if self._is_due():
            self.update()

    def update(self) -> None:
        """Add the present weights to the average. Without a trainer, call it after each optimizer step."""
        self._refuse_if_applied("update() is called")
        self._decay_power *= self.decay
        share = (1 - self.decay) / (1 - self._decay_power)
        averages = {}
        for name, tensor in self._tensors().items():
            weight = tensor.array.astype(working_dtype(tensor), copy=False)
            if name not in self._averages or not self.decay:
                averages[name] = Tensor(weight.copy())
                continue
            average = to_device(self._averages[name].array, device_of(weight))
            with np.errstate(invalid="ignore"):  # a mask's infinities stay as they are
                average += xp(weight).where(weight == average, 0, (weight - average) * share)
            averages[name] = Tensor(average)
        self._averages = averages
        self._set_due(False)

    def apply(self, need_restore: bool = True) -> AbstractContextManager[object]:
        """Put the average in the model until `restore()`. In a `with`, the block's end restores."""
        self._refuse_if_applied("apply() is called again")
        restoring = ExitStack()
        if arguments.flag("need_restore", need_restore):
            restoring.callback(self.restore)
        averages = self._in_own_dtypes()
        self._was_due = self._is_due()
        self._originals = {tensor: tensor.array.copy() for tensor in averages}
        _write(averages)
        return restoring

    def restore(self) -> None:
        """Put the trained weights back, to the bit."""
        if self._originals is None:
            raise RuntimeError("restore() has nothing to undo; call apply() first")
        _write(self._originals)
        self._originals = None
        self._set_due(self._was_due)

    def averaged_state_dict(self) -> OrderedDict[str, Tensor]:
        """Return a copy of the model's state with the averaged values, for `save` or `set_state_dict`."""
        state, averages = self._bound_model().state_dict(), self._in_own_dtypes()
        copies = {
            tensor: Tensor(averages[tensor] if tensor in averages else tensor.array.copy())
            for tensor in dict.fromkeys(state.values())
        }
        return OrderedDict((name, copies[tensor]) for name, tensor in state.items())

    def state_dict(self) -> dict[str, Any]:
        self._refuse_if_applied("the state is saved")
        state: dict[str, Any] = {"decay_power": self._decay_power, "is_due": self._is_due()}
        state["parameters"], state["buffers"], tensors = {}, {}, self._tensors()
        for name, average in self._averages.items():
            state["parameters" if isinstance(tensors.get(name), Parameter) else "buffers"][name] = average
        return state

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._refuse_if_applied("a state is loaded")
        tensors = self._tensors()
        saved = {**state["parameters"], **(state["buffers"] if self._uses_buffers else {})}
        problems = [
            f"{name}: {problem}"
            for name, value in saved.items()
            if (problem := _mismatch(value, tensors.get(name)))
        ]
        layer_state.raise_mismatches(problems, "the moving average")
        self._averages = {
            name: to_tensor(value, place=device_of(tensors[name].array).place)
            for name, value in saved.items()
        }
        self._decay_power = state["decay_power"]
        self._set_due(state["is_due"])

    def _keys_equal_on_all_ranks(self) -> list[str]:
        parameters = self._bound_model().parameters()
        return ["parameters"] if all(each.reducer is not None for each in parameters) else []

    def _is_due(self) -> bool:
        """Whether a parameter has changed since the last update. A skipped step changes none."""
        parameters = self._bound_model().parameters()
        return self._was_due or any(each.last_write[0] > self._seen for each in parameters)

    def _set_due(self, is_due: bool) -> None:
        self._was_due, self._seen = is_due, tick()

    def _bound_model(self) -> Layer:
        if self._model is None:
            raise RuntimeError("the moving average has no model; pass model=, or add it to the trainer")
        return self._model

    def _tensors(self) -> dict[str, Tensor]:
        """The tensors to average. A shared one is under its first name."""
        names: dict[Tensor, str] = {}
        for name, tensor in self._bound_model().state_dict().items():
            if is_floating(tensor.dtype) and (self._uses_buffers or isinstance(tensor, Parameter)):
                names.setdefault(tensor, name)
        return {name: tensor for tensor, name in names.items()}

    def _in_own_dtypes(self) -> dict[Tensor, Array]:
        return {
            tensor: to_device(self._averages[name].array, device_of(tensor.array)).astype(tensor.dtype)
            for name, tensor in self._tensors().items()
            if name in self._averages
        }

    def _refuse_if_applied(self, event: str) -> None:
        if self._originals is not None:
            raise RuntimeError(f"the model holds the averaged weights; call restore() before {event}")


def _mismatch(value: Any, tensor: Tensor | None) -> str | None:
    if tensor is None:
        return "not in the model"
    return layer_state.mismatch(value, tensor.shape, working_dtype(tensor))


def _write(arrays: Mapping[Tensor, Array]) -> None:
    for tensor, array in arrays.items():
        tensor.array[...] = array
        tensor.mark_written()
