"""Loss functions as layers."""

from trainref import arguments
from trainref.nn import functional
from trainref.nn.functional.loss import check_reduction
from trainref.nn.layer import Layer
from trainref.tensor import Tensor


class MSELoss(Layer):
    """See `functional.mse_loss`."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = check_reduction(reduction)

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return functional.mse_loss(input, label, self.reduction)


class CrossEntropyLoss(Layer):
    """See `functional.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        soft_label: bool = False,
        axis: int = -1,
        *,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.ignore_index = ignore_index
        self.reduction = check_reduction(reduction)
        self.soft_label = soft_label
        self.axis = axis
        self.label_smoothing = arguments.number("label_smoothing", label_smoothing, high=1)

    def forward(self, input: Tensor, label: Tensor) -> Tensor:
        return functional.cross_entropy(
            input,
            label,
            self.weight,
            self.ignore_index,
            self.reduction,
            self.soft_label,
            self.axis,
            label_smoothing=self.label_smoothing,
        )
