"""Gradient clipping, for an optimizer's `grad_clip`."""

from collections.abc import Sequence

from trainref.device import xp
from trainref.tensor import Tensor, arguments


class ClipGradByGlobalNorm:
    """Scale all gradients by one factor, so that together their norm is at most `clip_norm`."""

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = arguments.positive_number("clip_norm", clip_norm)

    def __call__(self, params_grads: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Return the (parameter, gradient) pairs with clipped copies of the gradients."""
        # In float64, because the squares of exploding gradients overflow. The factor stays on the device.
        squares = sum(xp().square(grad.array, dtype="float64").sum() for _, grad in params_grads)
        factor = self.clip_norm / xp().maximum(xp().sqrt(squares), self.clip_norm)
        scale = Tensor(xp().asarray(factor))
        return [(parameter, _scaled(grad, scale)) for parameter, grad in params_grads]


def _scaled(grad: Tensor, scale: Tensor) -> Tensor:
    if grad.dtype.itemsize == 2:  # a small factor would underflow in half precision
        return (grad * scale).astype(grad.dtype)
    return grad * scale.astype(grad.dtype)
