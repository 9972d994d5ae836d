"""Reading the state of Paddle's Adam and AdamW.

Its keys, such as "linear_0.w_0_moment1_0", come from counters in the process that wrote it and say nothing
of the model. Only their order, which is that of the optimizer's parameters, can be used.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainref.tensor import Tensor

_KEY = re.compile(r"(?P<parameter>.+)_(?P<slot>moment1|moment2|beta1_pow_acc|beta2_pow_acc)_\d+")


def read_adam_slots(state: Mapping[str, Any], parameters: Sequence[Tensor]) -> dict[Tensor, dict[str, Any]]:
    """Return each parameter's moments and powers. The caller checks their shapes."""
    entries: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        match = _KEY.fullmatch(str(key))
        if match is None:
            raise ValueError(
                f"the state is neither trainref's nor that of Paddle's Adam: it has the key {key!r}"
            )
        slots = entries.setdefault(match["parameter"], {})
        if match["slot"].startswith("moment"):
            slots[match["slot"]] = value
        else:
            power = np.asarray(value)
            slots[match["slot"].replace("pow_acc", "power")] = power.item() if power.size == 1 else value
    # Paddle keeps no moments for frozen parameters.
    trainable = [parameter for parameter in parameters if not parameter.stop_gradient]
    for candidates in (parameters, trainable):
        if len(candidates) == len(entries):
            return dict(zip(candidates, entries.values(), strict=True))
    raise ValueError(
        f"Paddle's state has moments for {len(entries)} parameters, but the optimizer trains {len(trainable)}"
    )
