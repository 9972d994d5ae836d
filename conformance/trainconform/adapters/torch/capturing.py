"""torch's graph mode, as every part enters it."""

from typing import Any

import torch


def compiled(model: Any) -> Any:
    """By default torch would run in eager mode whatever it cannot capture, and build the rest as C++."""
    return torch.compile(model, backend="aot_eager", fullgraph=True)
