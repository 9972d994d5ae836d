"""The settings of `to_static` that all parts use."""

import os
import tempfile
from typing import Any

import paddle


def to_static(layer: Any, full_graph: bool = False) -> Any:
    """`full_graph` is for what the default mode cannot put into a graph."""
    # Paddle writes the rewritten source under ~/.cache, and a killed child would leave it there.
    os.environ["HOME"] = tempfile.gettempdir()
    # Paddle would run a model as small as the suite's in eager mode, and whatever it cannot capture.
    os.environ.update(MIN_GRAPH_SIZE="0", STRICT_MODE="True")
    return paddle.jit.to_static(layer, full_graph=full_graph)
