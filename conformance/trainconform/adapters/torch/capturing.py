"""The settings of `torch.compile` that all parts use."""

from typing import Any

import torch

# By default torch falls back to eager mode for what it cannot capture, and compiles the rest as C++.
SETTINGS: dict[str, Any] = {"backend": "aot_eager", "fullgraph": True}


def compiled(model: Any) -> Any:
    return torch.compile(model, **SETTINGS)
