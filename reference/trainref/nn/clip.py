"""Gradient clipping, for an optimizer's `grad_clip`."""

from collections.abc import Callable, Sequence

from trainref import arguments
from trainref.device import CPU, Array, is_half
from trainref.tensor import Tensor
from trainref.tensor.dispatch import cast, common_device


class ClipGradByGlobalNorm:
    """Scale all gradients by one factor, so that together their norm is at most `clip_norm`."""

    def __init__(self, clip_norm: float) -> None:
        self.clip_norm = arguments.positive_number("clip_norm", clip_norm)

    def __call__(self, params_grads: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Return the (parameter, gradient) pairs with clipped copies of the gradients."""
        return self._clipped(params_grads, copies=True)

    def _clipped(
        self,
        params_grads: Sequence[tuple[Tensor, Tensor]],
        sum_over_ranks: Callable[[Array], Array] = lambda squares: squares,
        copies: bool = False,
    ) -> list[tuple[Tensor, Tensor]]:
        """Without `copies`, gradients that are within the limit may come back as they are."""
        if not params_grads:
            return []
        device = common_device((grad for _, grad in params_grads), "the gradients")
        squares = device.kernels.sum_of_squares([grad.array for _, grad in params_grads])
        norm = device.xp.sqrt(sum_over_ranks(squares))
        if not copies and device is CPU and norm <= self.clip_norm:
            return list(params_grads)
        # The factor stays on the device, so that the host need not wait for it.
        factor = device.xp.asarray(self.clip_norm / device.xp.maximum(norm, self.clip_norm))
        # A small factor would underflow in half precision.
        dtypes = {grad.array.dtype for _, grad in params_grads}
        factors = {dtype: Tensor(factor if is_half(dtype) else factor.astype(dtype)) for dtype in dtypes}
        return [(parameter, _scaled(grad, factors[grad.array.dtype])) for parameter, grad in params_grads]


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    array = gradient.array
    if array.ndim and array.dtype == factor.array.dtype and gradient.stop_gradient:
        return Tensor(array * factor.array)  # what the line below comes to, without its dispatch
    return cast(gradient * factor, gradient.dtype)
