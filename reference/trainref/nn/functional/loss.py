"""Loss functions. `reduction` is "mean", "sum" or "none"."""

from trainref import arguments
from trainref.nn.functional.activation import log_softmax
from trainref.nn.functional.common import as_indices
from trainref.ops import network
from trainref.tensor import Tensor, arithmetic
from trainref.tensor.dispatch import apply, autocast_for, cast, normalize_axis
from trainref.tensor.promotion import as_floating, as_tensor


def check_reduction(reduction: str) -> str:
    """Return `reduction`, if it is a known one."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is {reduction!r}; expected 'mean', 'sum' or 'none'")
    return reduction


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    if check_reduction(reduction) == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def mse_loss(input: Tensor, label: Tensor, reduction: str = "mean") -> Tensor:
    """Return the squared error. Shapes must be equal, since broadcasting [n, 1] with [n] trains wrongly."""
    input, label = autocast_for("mse_loss", as_floating(input)), as_tensor(label, beside=input)
    if input.shape != label.shape:
        raise ValueError(f"the label has the shape {label.shape}; expected the input's, {input.shape}")
    return _reduce((input - label).square(), reduction)


def cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    *,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return the cross-entropy of logits, with classes along `axis`.

    Labels are class numbers, in the input's shape with `axis` left out or of size 1. With `soft_label` they
    are probabilities, in the input's shape. The mean is over the labels that are not ignored, each counted
    with its class's `weight`, a constant; it is 0 if there are none.
    """
    check_reduction(reduction)
    smoothing = arguments.number("label_smoothing", label_smoothing, high=1)
    input = autocast_for("cross_entropy", as_floating(input))
    axis = normalize_axis(axis, input.ndim)
    if weight is not None and (soft_label or smoothing):
        raise ValueError("weight cannot be combined with soft_label or label_smoothing")
    if soft_label:
        if ignore_index != -100:
            raise ValueError("ignore_index cannot be combined with soft_label")
        return _reduce(_soft_losses(input, as_tensor(label, beside=input), axis, smoothing), reduction)

    label = as_indices(label, "without soft_label, labels", beside=input)
    logits, labels = _as_rows(input, label, axis)
    if reduction == "mean" and weight is None and not smoothing:
        return cast(apply(network.MEAN_CROSS_ENTROPY, logits, labels, ignore_index=ignore_index), input.dtype)
    losses, counts = _hard_losses(logits, labels, weight, ignore_index, smoothing)
    if reduction != "mean":
        return _reduce(cast(losses.reshape(label.shape), input.dtype), reduction)
    return cast(apply(network.COUNTED_MEAN, losses, counts), input.dtype)


def _soft_losses(logits: Tensor, label: Tensor, axis: int, smoothing: float) -> Tensor:
    if label.shape != logits.shape:
        raise ValueError(f"soft labels have the shape {label.shape}; expected the input's, {logits.shape}")
    target = cast(label, logits.dtype) * (1 - smoothing) + smoothing / logits.shape[axis]
    # A masked class has the logarithm -inf, and 0 * -inf is NaN.
    logarithms = arithmetic.where(target == 0, 0, log_softmax(logits, axis))
    return -(target * logarithms).sum(axis, keepdim=True)


def _as_rows(logits: Tensor, label: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the logits with one row for each label, and the labels flat."""
    shape = logits.shape
    before, classes, after = shape[:axis], shape[axis], shape[axis + 1 :]
    if label.shape not in ([*before, *after], [*before, 1, *after]):
        raise ValueError(
            f"the labels have the shape {label.shape}; expected {[*before, *after]} or "
            f"{[*before, 1, *after]} for logits of shape {logits.shape}"
        )
    if after:
        logits = logits.transpose([*range(axis), *range(axis + 1, logits.ndim), axis])
    if logits.ndim != 2:
        logits = logits.reshape([-1, classes])
    if logits.dtype.itemsize == 2:  # a sum of many losses overflows half precision
        logits = logits.astype("float32")
    return logits, label if label.ndim == 1 else label.flatten()


def _hard_losses(
    logits: Tensor, label: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Return each row's loss and how much it counts toward the mean."""
    classes = logits.shape[1]
    logarithms = log_softmax(logits)
    losses = apply(network.NEGATIVE_PICK, logarithms, label, ignore_index=ignore_index)
    counted = label != ignore_index
    if smoothing:
        losses = losses * (1 - smoothing) - logarithms.mean(-1) * counted * smoothing
    if weight is None:
        return losses, counted
    weight = as_tensor(weight, beside=logits).detach()
    if weight.shape != [classes]:
        raise ValueError(f"the weight has the shape {weight.shape}; expected [{classes}], one for each class")
    weights = weight[label * counted] * counted
    return losses * weights, weights
