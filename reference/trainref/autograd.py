"""Operators that users define, each with its own gradient."""

from collections.abc import Iterator, Sequence
from typing import Any

from trainref.device import Array, is_floating, xp
from trainref.tensor import Tensor, autocast, capturing, is_grad_enabled, no_grad
from trainref.tensor.graph import record_joint

__all__ = ["PyLayer", "PyLayerContext", "is_grad_enabled", "no_grad"]


class PyLayerContext:
    """Carries what `forward` keeps for `backward`: saved tensors, and any attribute that it sets."""

    _saved: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor) -> None:
        """Keep tensors. Changing one in place before the backward pass is then an error."""
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError("save_for_backward keeps only tensors; set other values as attributes of ctx")
        self._saved = tensors

    def saved_tensor(self) -> tuple[Tensor, ...]:
        return self._saved


class PyLayer:
    """Subclass it with two static methods, and call `apply`. Neither method records gradients.

    `forward(ctx, *args)` returns a tensor or a tuple of tensors. `backward(ctx, *gradients)` gets one
    gradient for each of them, and returns one, or None, for each tensor among `args`. It runs under the
    `auto_cast` state that `forward` had.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a PyLayer must define the static method forward(ctx, ...)")

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("a PyLayer must define the static method backward(ctx, ...)")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        nested = [item for arg in args if isinstance(arg, list | tuple) for item in arg]
        if any(isinstance(value, Tensor) for value in (*nested, *kwargs.values())):
            raise TypeError(f"{cls.__name__}.apply takes each tensor as a positional argument of its own")
        if capturing.current.recorder is not None:
            return capturing.current.recorder.apply_py_layer(cls, args, kwargs)
        context = PyLayerContext()
        with no_grad():
            returned = cls.forward(context, *args, **kwargs)
        outputs = [output.detach() for output in outputs_of(cls, returned)]
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        if is_grad_enabled() and not all(tensor.stop_gradient for tensor in inputs):
            _record(cls, context, inputs, outputs)
        return outputs[0] if isinstance(returned, Tensor) else tuple(outputs)


def outputs_of(layer: type[PyLayer], returned: Any) -> list[Tensor]:
    outputs = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not outputs or not all(isinstance(output, Tensor) for output in outputs):
        raise TypeError(f"{layer.__name__}.forward must return a tensor or a tuple of tensors")
    return outputs


def _record(
    layer: type[PyLayer], context: PyLayerContext, inputs: list[Tensor], outputs: list[Tensor]
) -> None:
    arrays = [output.array for output in outputs]
    floats = [position for position, output in enumerate(outputs) if is_floating(output.dtype)]
    wanted = [not tensor.stop_gradient for tensor in inputs]
    policy = autocast.current.policy

    def backward(gradients: Sequence[Array | None]) -> Iterator[tuple[Tensor, Array]]:
        known = {position: each for position, each in zip(floats, gradients, strict=True) if each is not None}
        given = [
            Tensor(
                xp(array).asarray(known[position]).copy()
                if position in known
                else xp(array).zeros_like(array)
            )
            for position, array in enumerate(arrays)
        ]
        with no_grad(), autocast.using(policy):
            returned = layer.backward(context, *given)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(results) != len(inputs):
            raise ValueError(
                f"{layer.__name__}.backward returned {len(results)} gradients; expected {len(inputs)}, "
                "one or None for each tensor that forward took"
            )
        for position, (tensor, result) in enumerate(zip(inputs, results, strict=True)):
            if result is None or not wanted[position]:
                continue
            if not isinstance(result, Tensor) or result.shape != tensor.shape:
                found = f"the shape {result.shape}" if isinstance(result, Tensor) else type(result).__name__
                raise ValueError(
                    f"{layer.__name__}.backward's gradient {position} has {found}; expected {tensor.shape}"
                )
            yield tensor, result.array.astype(tensor.dtype)

    last_writes = [tensor.last_write for tensor in context.saved_tensor()]
    record_joint(layer.__name__, backward, [outputs[position] for position in floats], last_writes)
