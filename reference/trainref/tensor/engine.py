"""The backward pass. It is a loop, so a graph may be of any depth. If it raises, no gradient changes."""

import heapq
from collections.abc import Sequence

import numpy as np

from trainref.device import Array, device_of, is_floating, xp
from trainref.device.dtypes import float32
from trainref.ops.layout import DETACH
from trainref.ops.slices import dense, summed
from trainref.tensor import capturing, creation, dispatch
from trainref.tensor.core import GradientReducer, Node, Tensor
from trainref.tensor.grad_mode import mode


def backward(x: Tensor, grad_tensor: Tensor | None = None, retain_graph: bool = False) -> None:
    """Add to each leaf's `grad` the gradient of this tensor's sum, weighted by `grad_tensor`.

    A half-precision leaf's `grad` becomes float32 when a second gradient is added to it.
    """
    if capturing.current.recorder is not None:
        if capturing.defer(backward, x, grad_tensor, retain_graph, changes=capturing.GRADIENTS):
            return
        capturing.refuse("backward()")
    if x.stop_gradient or not is_floating(x.dtype):
        raise RuntimeError(
            "backward() has nothing to differentiate: this tensor was computed under no_grad, "
            "or from no float tensor with stop_gradient=False"
        )
    if grad_tensor is None:
        seed = xp(x.array).ones(x.array.shape, x.dtype)
    else:
        seed = creation.to_tensor(grad_tensor, x.dtype, device_of(x.array).place).array
        if seed.shape != x.array.shape:
            raise ValueError(f"grad_tensor has the shape {list(seed.shape)}; expected {x.shape}")
    if mode.scaler is None and not mode.has_scaled_loss:
        _accumulate(_leaf_gradients(x, seed, retain_graph))
        return
    with np.errstate(all="ignore"):  # the scaler finds overflows, and expects some
        if mode.scaler is None:
            _accumulate(_leaf_gradients(x, seed, retain_graph))
            return
        scale = mode.scaler.get_scale()
        seed = xp(seed).asarray(_widened(seed) * scale).astype(seed.dtype, copy=False)
        gradients = [(leaf, unscaled(each, scale)) for leaf, each in _leaf_gradients(x, seed, retain_graph)]
        for _, gradient in gradients:
            gradient += gradient * 0  # infinity becomes NaN, which no clipping before the step can hide
        _accumulate(gradients)


def unscaled(gradient: Array, scale: float) -> Array:
    """Divide by the loss scale: in place, or into float32 where half precision would underflow."""
    gradient = _widened(gradient)
    gradient *= 1 / scale
    return gradient


def _accumulate(gradients: Sequence[tuple[Tensor, Array]]) -> None:
    by_reducer: dict[GradientReducer, dict[Tensor, Array]] = {each: {} for each in mode.expected_reducers}
    mode.expected_reducers.clear()
    for leaf, gradient in gradients:
        if leaf.reducer is not None:
            by_reducer.setdefault(leaf.reducer, {})[leaf] = gradient
            continue
        if leaf.grad is not None:
            gradient += leaf.grad.array
        leaf.grad = Tensor(gradient)
    if by_reducer:
        next(iter(by_reducer)).receive(by_reducer)


def clear_grad(x: Tensor, set_to_zero: bool = False) -> None:
    """Drop the gradient, or with `set_to_zero` replace it by zeros."""
    if capturing.current.recorder is not None and capturing.defer(
        clear_grad, x, set_to_zero, changes=capturing.GRADIENTS
    ):
        return
    x.grad = creation.zeros_like(x) if set_to_zero and x.grad is not None else None


def detach(x: Tensor) -> Tensor:
    """Return a tensor on the same memory through which no gradient flows."""
    return dispatch.apply(DETACH, x)


def _leaf_gradients(root: Tensor, seed: Array, retain_graph: bool) -> list[tuple[Tensor, Array]]:
    """Return each leaf behind `root` with its gradient, an array that nothing else refers to."""
    leaves: dict[Tensor, Array] = {}
    pending: dict[Node, Array] = {}
    latest_first: list[tuple[int, Node]] = []

    def send(tensor: Tensor, gradient: Array) -> None:
        node = tensor.node
        if node is None:
            gradient = dense(gradient)
            leaves[tensor] = _widened(leaves[tensor]) + _widened(gradient) if tensor in leaves else gradient
        elif node in pending:
            pending[node] = summed(pending[node], gradient)
        else:
            pending[node] = gradient
            heapq.heappush(latest_first, (-node.time, node))

    send(root, seed)
    while latest_first:
        _, node = heapq.heappop(latest_first)
        node.check()
        for source, gradient in node.gradients(dense(pending.pop(node))):
            send(source, gradient)
        node.has_run_backward = True
        if not retain_graph:
            node.free()
    for leaf, gradient in leaves.items():
        if leaf.array.itemsize == 2:
            # Only a gradient that is added to an earlier one is left in float32.
            leaves[leaf] = gradient.astype(leaf.dtype if leaf.grad is None else float32, copy=False)
    return list(zip(leaves, _unshared(list(leaves.values())), strict=True))


def _widened(gradient: Array) -> Array:
    """Return a term of a sum. In half precision, a sum of a few hundred would stop growing."""
    return gradient.astype(float32) if gradient.itemsize == 2 else gradient


def _unshared(gradients: Sequence[Array]) -> list[Array]:
    """Copy the gradients that are views or repeats, as when a sum hands one array to both of its terms.

    All end up contiguous, so that the order of a sum over one does not depend on which were copied.
    """
    seen: set[int] = set()
    arrays = []
    for given in gradients:
        gradient = np.asarray(given) if isinstance(given, np.generic) else given
        shared = gradient.base is not None or id(gradient) in seen or not gradient.flags.c_contiguous
        seen.add(id(gradient))
        arrays.append(gradient.copy() if shared else gradient)
    return arrays
