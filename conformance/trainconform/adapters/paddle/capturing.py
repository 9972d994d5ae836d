"""Paddle's graph mode, as every part enters it."""

import os
import tempfile
from typing import Any

import paddle


def to_static(layer: Any) -> Any:
    """By default Paddle would run in eager mode whatever it cannot capture."""
    # Paddle writes the rewritten source under ~/.cache, and a killed child would leave it there.
    os.environ["HOME"] = tempfile.gettempdir()
    return paddle.jit.to_static(layer, full_graph=True)
