"""Level O2, at which the parameters themselves are half precision."""

from collections.abc import Sequence
from typing import Any

from trainref.arguments import check_type, flag
from trainref.device import DTypeLike
from trainref.device.dtypes import float32
from trainref.nn import BatchNorm1D, Layer, LayerNorm
from trainref.optimizer import Optimizer
from trainref.tensor.autocast import half_dtype

_Excluded = Layer | type[Layer]


def decorate(
    models: Layer | Sequence[Layer],
    optimizers: Optimizer | Sequence[Optimizer] | None = None,
    level: str = "O1",
    dtype: DTypeLike = "float16",
    master_weight: bool | None = None,
    *,
    excluded_layers: _Excluded | Sequence[_Excluded] | None = None,
) -> Any:
    """At "O2", convert float32 parameters to `dtype` in place. "O1" changes nothing.

    Norm layers and `excluded_layers`, which are layers or their classes, stay float32. The optimizers keep
    float32 master weights unless `master_weight` is False. It returns `models`, or `(models, optimizers)`.
    """
    if level not in ("O1", "O2"):
        raise ValueError(f"level is {level!r}; expected 'O1' or 'O2'")
    half = half_dtype(dtype)
    has_masters = master_weight is None or flag("master_weight", master_weight)
    for model in _listed(models):
        check_type("each model", model, Layer)
    for optimizer in _listed(optimizers):
        check_type("each optimizer", optimizer, Optimizer, "an Optimizer")
    excluded = _listed(excluded_layers)
    for each in excluded:
        if not issubclass(each if isinstance(each, type) else type(each), Layer):
            raise TypeError(f"excluded_layers holds layers and their classes, found {each!r}")

    if level == "O2":
        classes = (BatchNorm1D, LayerNorm, *(each for each in excluded if isinstance(each, type)))
        layers = [layer for model in _listed(models) for layer in model.sublayers(include_self=True)]
        kept = [layer for layer in layers if isinstance(layer, classes) or layer in excluded]
        parameters = {each for model in _listed(models) for each in model.parameters()}
        parameters.difference_update(*(layer.parameters() for layer in kept))
        if any(parameter.reducer is not None for parameter in parameters):
            raise ValueError("decorate the model before wrapping it in DataParallel or sharding it")
        for parameter in parameters:
            if parameter.dtype == float32:
                parameter.array = parameter.array.astype(half)
                parameter.mark_written()
        for optimizer in _listed(optimizers):
            optimizer._multi_precision = has_masters
    return models if optimizers is None else (models, optimizers)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
