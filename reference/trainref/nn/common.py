"""Linear, Embedding and Dropout."""

from trainref import arguments
from trainref.nn import functional
from trainref.nn.functional.common import padding_row
from trainref.nn.initializer import Initializer
from trainref.nn.layer import Layer, ParameterSpec
from trainref.tensor import Tensor


class Linear(Layer):
    """`x @ weight + bias`, with a weight of shape [in, out]. `bias_attr=False` leaves out the bias."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_attr: Initializer | None = None,
        bias_attr: ParameterSpec = None,
    ) -> None:
        super().__init__()
        shape = [
            arguments.integer("in_features", in_features),
            arguments.integer("out_features", out_features),
        ]
        self.weight = self.create_parameter(shape, weight_attr)
        self.bias = None if bias_attr is False else self.create_parameter(shape[1:], bias_attr, is_bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class Embedding(Layer):
    """A table with one row for each id. The padding id gives zeros and is not trained."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        weight_attr: Initializer | None = None,
    ) -> None:
        super().__init__()
        rows = arguments.integer("num_embeddings", num_embeddings)
        columns = arguments.integer("embedding_dim", embedding_dim)
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, rows)
        self.weight = self.create_parameter([rows, columns], weight_attr)
        if self.padding_idx is not None:
            self.weight[self.padding_idx] = 0

    def forward(self, x: Tensor) -> Tensor:
        return functional.embedding(x, self.weight, self.padding_idx)


class Dropout(Layer):
    """See `functional.dropout`. After `eval()` it passes its input through."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = arguments.number("p", p, high=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.dropout(x, self.p, training=self.training)
