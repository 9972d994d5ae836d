"""torch's graph mode, as every part enters it."""

from typing import Any

import torch

# By default torch would run in eager mode whatever it cannot capture, and build the rest as C++.
SETTINGS: dict[str, Any] = {"backend": "aot_eager", "fullgraph": True}


def compiled(model: Any) -> Any:
    return torch.compile(model, **SETTINGS)
