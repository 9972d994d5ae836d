"""Layer and batch normalization. `weight_attr=False` or `bias_attr=False` leaves that parameter out."""

import math
from collections.abc import Sequence

from trainref import arguments
from trainref.nn import functional
from trainref.nn.initializer import Constant
from trainref.nn.layer import Layer, ParameterSpec
from trainref.tensor import Tensor, creation


class _Norm(Layer):
    def __init__(
        self, size: int, epsilon: float, weight_attr: ParameterSpec, bias_attr: ParameterSpec
    ) -> None:
        super().__init__()
        self.epsilon = arguments.number("epsilon", epsilon)
        self.weight = (
            None
            if weight_attr is False
            else self.create_parameter([size], weight_attr, default_initializer=Constant(1))
        )
        self.bias = None if bias_attr is False else self.create_parameter([size], bias_attr, is_bias=True)


class LayerNorm(_Norm):
    """See `functional.layer_norm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: ParameterSpec = None,
        bias_attr: ParameterSpec = None,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = [arguments.integer("normalized_shape", size) for size in sizes]
        super().__init__(math.prod(self.normalized_shape), epsilon, weight_attr, bias_attr)

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.epsilon)


class BatchNorm1D(_Norm):
    """See `functional.batch_norm`. The running statistics are the buffers `_mean` and `_variance`."""

    _mean: Tensor
    _variance: Tensor

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: ParameterSpec = None,
        bias_attr: ParameterSpec = None,
        data_format: str = "NCL",
    ) -> None:
        super().__init__(arguments.integer("num_features", num_features), epsilon, weight_attr, bias_attr)
        if data_format not in ("NC", "NCL", "NLC"):
            raise ValueError(f"data_format is {data_format!r}; expected 'NC', 'NCL' or 'NLC'")
        self.momentum = arguments.number("momentum", momentum, high=1)
        self.data_format = data_format
        self.register_buffer("_mean", creation.zeros([num_features]))
        self.register_buffer("_variance", creation.ones([num_features]))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in (2, 3):
            raise ValueError(f"the input has the shape {list(x.shape)}; expected two or three axes")
        return functional.batch_norm(
            x,
            self._mean,
            self._variance,
            self.weight,
            self.bias,
            self.training,
            self.momentum,
            self.epsilon,
            self.data_format,
        )
