"""The data-parallel wrapper."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from trainref import arguments, rng
from trainref.device import device_of
from trainref.distributed.buckets import Bucket, make_buckets
from trainref.distributed.environment import current_group, init_parallel_env
from trainref.distributed.reducer import Reducer
from trainref.nn import Layer
from trainref.tensor import Tensor, capturing, is_grad_enabled


class DataParallel(Layer):
    """A layer that all ranks train together. In one process it computes just what the inner layer does.

    Wrapping gives every rank rank 0's state. After `backward()`, each gradient is the mean over the ranks; a
    parameter that a rank did not use counts as zero there, whatever `find_unused_parameters` says. Gradients
    travel in buckets of `comm_buffer_size` MiB. The state has the inner layer's keys.
    """

    _layers: Layer

    def __init__(
        self, layers: Layer, *, comm_buffer_size: float = 25, find_unused_parameters: bool = False
    ) -> None:
        super().__init__()
        self._bucket_bytes = arguments.positive_number("comm_buffer_size", comm_buffer_size) * 2**20
        # Sharing the location keeps the wrapper out of the names in optimizer state.
        if isinstance(layers, Layer):
            self._model_location = layers._model_location
            self.training = layers.training
        self.add_sublayer("_layers", layers)
        init_parallel_env()
        if current_group().size > 1:
            self._sync_state()
            self._connect(sharded=[])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        group = current_group()
        if group.size == 1:
            return self._layers(*args, **kwargs)
        capturing.require_eager("a DataParallel layer on several ranks")
        if is_grad_enabled():
            self._expect_backward()
        with rng.for_rank(group.rank):
            return self._layers(*args, **kwargs)

    def state_dict(self) -> OrderedDict[str, Tensor]:
        """Return the inner layer's state."""
        return self._layers.state_dict()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Keep gradients on this rank inside the block. The next backward pass outside averages them too."""
        with no_sync_for(self.parameters()):
            yield

    def _sync_state(self) -> None:
        group, state = current_group(), self.state_dict()
        layout = [
            f"{key} ({tensor.dtype}{tensor.shape} on the {device_of(tensor.array).name[:3]}"
            f"{', frozen' if tensor.stop_gradient else ''})"
            for key, tensor in state.items()
        ]
        first, *others = group.all_gather_object("the wrapping of a model", layout)
        for rank, other in enumerate(others, start=1):
            for expected, found in itertools.zip_longest(first, other, fillvalue="nothing"):
                if expected != found:
                    raise ValueError(
                        f"the ranks' models differ: rank 0 has {expected} where rank {rank} has {found}"
                    )
        for tensor in dict.fromkeys(state.values()):
            array = tensor.array.astype(tensor.dtype, order="C", copy=False)
            group.broadcast(array)
            if array is not tensor.array:
                tensor.array[...] = array
            tensor.mark_written()

    def _connect(self, sharded: Sequence[Bucket]) -> Reducer:
        group, taken = current_group(), {parameter for bucket in sharded for parameter in bucket.parameters}
        rest = [parameter for parameter in self.parameters() if parameter not in taken]
        return Reducer(group, make_buckets(rest, group, self._bucket_bytes), sharded)

    def _expect_backward(self) -> None:
        parameters = self.parameters()
        if any(each.reducer is None and not each.stop_gradient for each in parameters):
            name = next(name for name, each in self._layers.named_parameters() if each.reducer is None)
            raise RuntimeError(
                f"{name} was added, replaced or copied after the model was wrapped, so its gradient would "
                "not be averaged; wrap the model again"
            )
        for reducer in reducers_of(parameters):
            reducer.expect_backward()


def reducers_of(parameters: Sequence[Tensor]) -> list[Reducer]:
    """Return these parameters' reducers, in the same order on all ranks."""
    reducers = {each.reducer for each in parameters if isinstance(each.reducer, Reducer)}
    return sorted(reducers, key=lambda reducer: reducer.serial)


@contextmanager
def no_sync_for(parameters: Sequence[Tensor]) -> Iterator[list[Reducer]]:
    """During the block, these parameters' gradients accumulate on this rank without being averaged."""
    with ExitStack() as stack:
        reducers = reducers_of(parameters)
        for reducer in reducers:
            stack.enter_context(reducer.no_sync())
        yield reducers
