"""The state part: models, their state dicts, and the files that hold them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainconform.backend.net import Array, Net
from trainconform.backend.part import Part, absent


class StatePart(Part, ABC):
    """Models, tensors and optimizers are the framework's own objects, which the suite hands back.

    Tensors must take NumPy's slices. The abstract methods are needed; a clause that meets one of the others
    unwritten is `unsupported`.
    """

    dtypes: Collection[str] = ("float32",)
    """NumPy's names for the dtypes that the framework's tensors have."""
    suffixes: Sequence[str] = (".bin",)
    """One file suffix for each format that `save` writes. The first must take optimizer state."""
    model_formats: Sequence[str] = ()
    """A name for each format of `save_model`, if the framework has its own way to save a whole model."""

    @abstractmethod
    def build(self, net: Net) -> Any:
        """A model that starts from `net.weights()`. Raise `Unsupported` for an option that it lacks."""

    @abstractmethod
    def read(self, model: Any) -> Mapping[str, Array]:
        """The model's values under `Net`'s names, taken from its layers and not from its state dict."""

    @abstractmethod
    def get_state(self, model: Any) -> Mapping[str, Any]:
        """The framework's flat state dict, as it gives it."""

    @abstractmethod
    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        """Load a state dict. Return what the framework returns, and let what it raises pass."""

    @abstractmethod
    def tensor(self, array: Array) -> Any:
        """A new tensor with the array's dtype and values."""

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """The tensor's values; bfloat16 as `ml_dtypes.bfloat16`."""

    def build_half(self, net: Net, dtype: str) -> Any:
        """Like `build`, with "float16" or "bfloat16" parameters. `read` and `step` use that dtype too."""
        raise absent("state.build_half")

    def overwrite(self, tensor: Any, array: Array) -> None:
        """Write the array into the tensor, in place."""
        raise absent("state.overwrite")

    def transpose(self, tensor: Any) -> Any:
        """A matrix transposed, as a view if the framework has views."""
        return tensor.T

    def save(self, state: Any, path: str) -> None:
        raise absent("state.save")

    def load(self, path: str) -> Any:
        raise absent("state.save")

    def save_model(self, model: Any, folder: Path, model_format: str) -> None:
        """Hand the model itself to the framework, to be saved in this empty folder."""
        raise absent("state.save_model")

    def load_model(self, model: Any, folder: Path, model_format: str) -> None:
        """Have the framework load that folder into another model of the same shape."""
        raise absent("state.save_model")

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        """A new Adam over all the model's parameters."""
        raise absent("state.optimizer")

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        """One new Adam over the parameters of all these models, in this order. `step` takes any one of them.

        Pass the names on only if the framework's optimizer takes names.
        """
        raise absent("state.joint_optimizer")

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        """One update in training mode."""
        raise absent("state.optimizer")

    def get_optimizer_state(self, optimizer: Any) -> Any:
        raise absent("state.get_optimizer_state")

    def set_optimizer_state(self, optimizer: Any, state: Any) -> object:
        raise absent("state.get_optimizer_state")

    def capture(self, model: Any) -> Any:
        """The model in graph mode, as the framework returns it. Every method that takes a model must take it.

        Calls must run as one graph, with no silent fallback to eager mode. It needs `outputs` too.
        """
        raise absent("state.capture")

    def outputs(self, model: Any, inputs: Array, training: bool) -> Array:
        """Call the model as `step` does, or else in evaluation mode, and leave it in training mode."""
        raise absent("state.capture")

    def wrap(self, model: Any) -> Any:
        """The data-parallel wrapper, in one process. `get_state` and `set_state` must take it."""
        raise absent("state.wrap")

    def parameter(self, array: Array) -> Any:
        """A trainable tensor."""
        raise absent("state.parameter_list")

    def parameter_list(self, parameters: Sequence[Any]) -> Any:
        """The framework's list, with `len`, iteration, `[i] =` and `append`. `get_state` must take it."""
        raise absent("state.parameter_list")

    def square_gradients(self, parameter_list: Any) -> Sequence[Array | None]:
        """Sum the squares of all entries, run backward, and give each registered parameter's gradient."""
        raise absent("state.parameter_list")

    def captured_square_gradients(self, parameter_list: Any) -> Sequence[Array | None]:
        """Like `square_gradients`, with the sum computed by a graph that is captured now."""
        raise absent("state.captured_square_gradients")
