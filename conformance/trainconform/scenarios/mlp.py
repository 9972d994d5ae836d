"""The suite's small model in NumPy: its batches, and its expected outputs and gradients in float64."""

from collections.abc import Sequence

import numpy as np

from trainconform.backend import Array, Arrays, Net
from trainconform.harness.expect import checked_arrays, require, same_bits

EPSILON = 1e-5


def random_batch(net: Net, seed: int | Sequence[int], shape: tuple[int, ...] = (8,)) -> tuple[Array, Array]:
    """Inputs and targets. `shape` leaves out the feature axis."""
    random = np.random.default_rng(seed)
    inputs, targets = (
        random.uniform(-1, 1, (*shape, width)).astype(np.float32) for width in (net.sizes[0], net.sizes[-1])
    )
    return inputs, targets


def checked_values(net: Net, values: object) -> Arrays:
    """Copies the weights and running statistics that an adapter's `read` returned."""
    names = [*net.weights(), *(["mean", "variance"] if net.batch_norm else [])]
    return checked_arrays(values, names, "what read() returns")


def require_initial_weights(net: Net, values: Arrays) -> None:
    initial = net.weights()
    is_initial = same_bits({name: values[name] for name in initial}, initial)
    require(is_initial, "read() of a new model must give net.weights()")


def _forward(
    net: Net, values: Arrays, inputs: Array, training: bool, bypass: bool = False
) -> tuple[dict[int, Array], Array]:
    """The input of each dense layer that ran, and the outputs."""
    layer_inputs, x, last = {}, inputs.astype(np.float64), len(net.sizes) - 2
    for layer in range(last + 1):
        if bypass and layer == 1:
            continue
        layer_inputs[layer] = x
        x = x @ values[f"w{layer}"] + values[f"b{layer}"]
        if layer == 0 and net.batch_norm:
            mean, variance = (x.mean(0), x.var(0)) if training else (values["mean"], values["variance"])
            x = (x - mean) / np.sqrt(variance + EPSILON)
        if layer < last:
            x = np.tanh(x)
    return layer_inputs, x


def outputs(net: Net, values: Arrays, inputs: Array, training: bool = True) -> Array:
    """The outputs before dropout."""
    return _forward(net, values, inputs, training)[1]


def gradients(
    net: Net,
    values: Arrays,
    inputs: Array,
    targets: Array,
    *,
    dropout_mask: Array | float = 1.0,
    tanh_gradient_scale: float = 1.0,
    bypass: bool = False,
) -> Arrays:
    """The gradients of the mean squared error. With `bypass`, layer 1 is skipped and has none."""
    assert not net.batch_norm
    layer_inputs, y = _forward(net, values, inputs, True, bypass)
    grad = 2 * (y * dropout_mask - targets) * dropout_mask / targets.size
    result: Arrays = {}
    for layer, x in reversed(layer_inputs.items()):
        result |= {f"w{layer}": x.T @ grad, f"b{layer}": grad.sum(0)}
        grad = grad @ values[f"w{layer}"].T * (1 - x**2) * tanh_gradient_scale
    return result
