"""The graph part: a model or a function, run eagerly and as a captured graph, and exported."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainconform.backend.net import Array, Net
from trainconform.backend.part import Part, absent, feature


def mark_python() -> None:
    """Call this first in the model's forward code.

    It does nothing, so any compiler can trace through it. The suite watches whether Python still runs it once
    the model is captured: a graph mode that fell back to eager is never graded as a graph.
    """


@dataclass(frozen=True, kw_only=True)
class GraphPlan:
    """A model. Fields made by `feature` are listed in `GraphPart.supports`."""

    net: Net = field(default_factory=Net)
    """It is never tied. Its batch normalization has scale 1, shift 0 and epsilon 1e-5."""

    dropout: float = feature(0.0)
    """Dropout on the outputs, after the last layer. In training it divides what it keeps by `1 - dropout`."""
    custom_gradient: float | None = feature(None)
    """Each tanh is a user's operator, with `y = tanh(x)` and its own rule `g * (1 - y * y) * this`."""
    dead_branch: bool = feature(False)
    """The forward code also computes `sin(inputs)`, and drops it."""
    factor: Callable[[], float | Array] | None = feature(None)
    """The forward code calls it, and multiplies the outputs by the result: a float as it is, and a float32
    array once it is made a tensor."""


class GraphPart(Part, ABC):
    """A model is whatever the adapter needs, such as a layer, or a box of parameters and a function.

    The suite hands it back. Each method that takes one takes an eager and a captured one alike. Let what the
    framework raises pass, and never capture again, clear a cache or reseed on its behalf.
    """

    @abstractmethod
    def tensor(self, array: Array) -> Any:
        """A new tensor on the backend's device, with the array's dtype and values."""

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """The tensor's values, also if it records gradients."""

    @abstractmethod
    def build(self, plan: GraphPlan) -> Any:
        """An eager model in training mode, from `plan.net.weights()`. Its forward code calls `mark_python()`.

        Raise `Unsupported` if the framework lacks batch normalization.
        """

    @abstractmethod
    def capture(self, model: Any) -> Any:
        """The model in graph mode, whole, with no fallback to eager. The suite uses only what is returned."""

    @abstractmethod
    def read(self, model: Any) -> Mapping[str, Array]:
        """The model's values under `Net`'s names, taken from its layers."""

    @abstractmethod
    def forward(self, model: Any, inputs: Array) -> Any:
        """The output tensor of a plain call, in the model's present mode."""

    @abstractmethod
    def gradients(
        self, model: Any, inputs: Array, targets: Array
    ) -> tuple[Array, Mapping[str, Array | None]]:
        """One call's outputs, and the gradient of their mean squared error for each of `net.weights()`.

        None is a weight that got no gradient. Leave the weights as they are, and no gradient behind.
        """

    @abstractmethod
    def step(self, model: Any, inputs: Array, targets: Array, learning_rate: float) -> None:
        """One update of the framework's plain SGD, on the mean squared error."""

    def set_training(self, model: Any, training: bool) -> None:
        """Switch to training or evaluation. Raise `Unsupported` for a loaded model whose mode is fixed."""
        raise absent("graph.set_training")

    def seed(self, seed: int) -> None:
        """Seed the generator that dropout draws from."""
        raise absent("graph.seed")

    def load_state(self, model: Any, source: Any) -> None:
        """Load the state dict of `source`, an eager model of the same shape."""
        raise absent("graph.load_state")

    def assign(self, model: Any, name: str, value: Array) -> None:
        """Write to one of `net.weights()` in place. The value has `Net`'s layout."""
        raise absent("graph.assign")

    def forward_no_grad(self, model: Any, inputs: Array) -> Any:
        """As `forward`, inside the framework's no-grad block."""
        raise absent("graph.forward_no_grad")

    def backward(self, model: Any, outputs: Any) -> Sequence[Array | None]:
        """Run backward from the sum of that tensor, unchecked. Give each parameter's gradient, and clear it.

        The order is free, and the model may be a loaded one.
        """
        raise absent("graph.forward_no_grad")

    def operators(self) -> Mapping[str, Callable[..., Any]]:
        """Those of these operators that the framework has, by name. Each returns one tensor.

        All arguments are positional, and `x`, `y`, `mask`, `ids` and `weight` are tensors.
        As in NumPy: `add`, `subtract`, `multiply`, `divide`, `maximum`, `matmul` (x, y); `exp`, `log`,
        `sqrt`, `abs`, `tanh`, `sin` (x); `sum`, `mean`, `max`, `argmax` (x, axis); `reshape` (x, shape);
        `transpose` (x, axes); `clip` (x, low, high); `where` (mask, x, y); `concat` (x, y, axis).
        Of networks: `relu`, `sigmoid`, `gelu` (x), the exact one; `softmax`, `log_softmax` (x, axis);
        `layer_norm` (x, size), over the last axis, with epsilon 1e-5; `embedding` (ids, weight);
        `cross_entropy` (x, ids), the mean over rows of logits; `conv2d` (x, weight) and `max_pool2d`
        (x, size), on NCHW with no padding, with the strides 1 and `size`.
        """
        raise absent("graph.operators")

    def capture_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """In graph mode, a function of tensors that calls `operators()` and returns a list of tensors."""
        raise absent("graph.operators")

    def export(self, model: Any, example: Array, path: str) -> None:
        """Export an eager model, in evaluation mode, for inputs of the example's shape.

        `path` has no suffix, and is in an empty folder that the framework may fill.
        """
        raise absent("graph.export")

    def load(self, path: str) -> Any:
        """What `export` wrote, as a model for `forward`. Do not build the model's class."""
        raise absent("graph.export")

    def exported_operators(self, loaded: Any) -> Sequence[str]:
        """The name of each operation in a loaded model's graph, as often as it occurs."""
        raise absent("graph.exported_operators")

    def export_sum(self, inputs: Sequence[str], used: Sequence[str], path: str) -> None:
        """Export a graph with float32 [2, 3] inputs of these names. Its output adds the two in `used`."""
        raise absent("graph.export_sum")

    def program_calls(self, folder: str) -> tuple[Any, Mapping[str, Callable[[Any], object]]]:
        """A Program, and by name the calls of the framework that need one. Each must succeed on this one.

        A call passes its argument on, unchecked, where the Program is due. `folder` is empty.
        """
        raise absent("graph.program_calls")
