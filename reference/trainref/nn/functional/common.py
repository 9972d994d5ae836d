"""Linear maps, table look-ups and dropout."""

from trainref import arguments
from trainref.device.dtypes import int64
from trainref.ops import network
from trainref.tensor import Tensor, arithmetic, capturing
from trainref.tensor.dispatch import apply, autocast_for, cast
from trainref.tensor.promotion import as_floating, as_tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight + bias`, for a weight of shape [in, out]."""
    x = as_tensor(x, beside=weight)
    shape = weight.shape
    if len(shape) != 2 or x.shape[-1:] != shape[:1]:
        raise ValueError(f"an input of shape {x.shape} does not fit a weight of shape {weight.shape}")
    if x.dtype != weight.dtype:
        x, weight = autocast_for("linear", x), autocast_for("linear", weight)
        if x.dtype != weight.dtype:
            raise TypeError(
                f"the input is {x.dtype} but the weight is {weight.dtype}; convert one with astype()"
            )
    if bias is None:
        return apply(network.LINEAR, x, weight)
    if bias.shape != shape[1:]:
        raise ValueError(f"the bias has the shape {bias.shape}; expected {weight.shape[1:]}")
    return apply(network.LINEAR, x, weight, bias)


def as_indices(x: Tensor, what: str, beside: Tensor | None = None) -> Tensor:
    """Return `x` as an int64 tensor, if it holds integers."""
    x = as_tensor(x, beside)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, found dtype {x.dtype}")
    return cast(x, int64)


def padding_row(padding_idx: int, rows: int) -> int:
    """Return the padding id counted from the front."""
    if not -rows <= padding_idx < rows:
        raise ValueError(f"padding_idx {padding_idx} is out of range for {rows} rows")
    return padding_idx % rows


def embedding(x: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Return the weight's row for each id. The padding id gives zeros, and its row gets no gradient."""
    ids = as_indices(x, "ids", beside=weight)
    if weight.ndim != 2:
        raise ValueError(f"the weight has the shape {weight.shape}; expected two axes")
    rows = apply(network.EMBEDDING, weight, ids)
    if padding_idx is None:
        return rows
    return arithmetic.where(ids.unsqueeze(-1) == padding_row(padding_idx, len(weight)), 0, rows)


def one_hot(x: Tensor, num_classes: int) -> Tensor:
    """Return float32 rows with a 1 at each id."""
    ids = as_indices(x, "ids")
    return apply(network.ONE_HOT, ids, classes=arguments.integer("num_classes", num_classes))


def dropout(x: Tensor, p: float = 0.5, *, training: bool = True) -> Tensor:
    """In training, zero each element with probability `p` and scale the others by 1 / (1 - p)."""
    p = arguments.number("p", p, high=1)
    x = as_floating(x)
    if not training or p == 0:
        return x
    if p == 1:
        return x * 0
    return apply(network.DROPOUT, x, capturing.next_key(), p=p)
