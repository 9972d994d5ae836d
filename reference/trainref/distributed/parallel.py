"""The data-parallel wrapper."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainref.distributed.environment import init_parallel_env
from trainref.nn import Layer
from trainref.tensor import Tensor


class DataParallel(Layer):
    """A layer that all ranks train together. In one process it computes just what the inner layer does.

    Its state has the inner layer's keys, so that either loads the other's.
    """

    _layers: Layer

    def __init__(self, layers: Layer) -> None:
        super().__init__()
        init_parallel_env()
        # Sharing the location keeps the wrapper out of the names in optimizer state.
        if isinstance(layers, Layer):
            self._model_location = layers._model_location
            self.training = layers.training
        self.add_sublayer("_layers", layers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._layers(*args, **kwargs)

    def state_dict(self) -> OrderedDict[str, Tensor]:
        """Return the inner layer's state."""
        return self._layers.state_dict()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients on this rank inside the block, as they always are in one process."""
        yield
