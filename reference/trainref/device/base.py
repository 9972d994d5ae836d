"""What a device offers: an array module, copies, and the work that is no plain array expression.

A device's work is done in the order in which it was asked for, perhaps after the call has returned.
Only `download`, `synchronize` and a `Transfer` make the host wait.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias

from numpy.typing import NDArray

from trainref.device.places import CPUPlace, CUDAPlace

# An array of some device's module. NumPy and CuPy share no static type.
Array: TypeAlias = Any
HostArray: TypeAlias = NDArray[Any]


class AdamUpdate(NamedTuple):
    """One parameter's step, on contiguous arrays of one shape and type. Bias corrections are in the scalars.

    Each scalar, `1 - beta` included, is rounded to that type, and so is each operation, in this order:
        gradient + decay * weight                      (only if decay is not 0)
        moment1 = moment1 * beta1 + (1 - beta1) * gradient
        moment2 = moment2 * beta2 + ((1 - beta2) * gradient) * gradient
        weight = weight * shrink - (step_size * moment1) / (sqrt(moment2) + epsilon)

    With `rounded`, a half-precision parameter, `weight` is its float32 master, and the gradient has either
    type. The step ends by rounding the master into it. An element of it that is not its master rounded has
    been written from outside, and replaces that master first.
    """

    weight: Array
    gradient: Array
    moment1: Array
    moment2: Array
    beta1: float
    beta2: float
    step_size: float
    epsilon: float
    shrink: float
    decay: float
    rounded: Array | None = None


class SgdUpdate(NamedTuple):
    """One half-precision parameter's step. The arrays and the rounding are as in `AdamUpdate`.

    The master becomes weight - rate * (gradient + decay * weight), without that sum if decay is 0.
    """

    weight: Array
    gradient: Array
    rate: float
    decay: float
    rounded: Array


class Transfer(NamedTuple):
    """A copy into host memory that may still be under way. `wait()` returns once it is complete."""

    wait: Callable[[], None]


class Kernels(Protocol):
    """The work that each device has its own code for. Floats are float32 or float64, and indices int64."""

    @property
    def adam_variants(self) -> Sequence[str]:
        """The ways to run `adam`, by name, the default first. All give the same bits."""

    def adam(self, updates: Sequence[AdamUpdate], variant: str) -> None:
        """Take the steps, in place."""

    def sgd(self, updates: Sequence[SgdUpdate]) -> None:
        """Take the steps, in place."""

    def sum_of_squares(self, arrays: Sequence[Array]) -> Array:
        """Return the sum over all arrays as a 0-d float64, in which exploding gradients do not overflow."""

    def random_words(self, key: int, count: int) -> Array:
        """Return the first `count` 32-bit words of the Philox4x64-10 stream with key (`key`, 0).

        Word i is in the block with counter (i // 8 + 1, 0, 0, 0). A block's four outputs give their low half,
        then their high half. So any word can be computed alone, on any device.
        """

    def dropout(self, x: Array, key: int, p: float) -> Array:
        """Return x * kept * (1 / (1 - p)). Element i is kept if word i is at least int(p * 2**32); p < 1."""

    def scatter_add(self, target: Array, rows: Array, values: Array) -> None:
        """Add `values[i]` to `target[rows[i]]`, for i in order. `target` is a contiguous matrix."""

    def erf(self, x: Array) -> Array:
        """Return the error function of each element."""

    def mean_cross_entropy(self, logits: Array, labels: Array, ignore_index: int) -> Array:
        """Return the 0-d mean of -log_softmax(logits)[row, labels[row]] over the rows that count, or 0."""

    def mean_cross_entropy_gradient(self, g: Array, logits: Array, labels: Array, ignore_index: int) -> Array:
        """Return the logits' gradient, given the mean's."""


class Device(ABC):
    """The CPU, or one GPU."""

    name: str
    place: CPUPlace | CUDAPlace
    xp: Any
    """NumPy or CuPy."""
    kernels: Kernels

    @abstractmethod
    def upload(self, host: HostArray) -> Array:
        """Return a host array's values on this device. The CPU returns the array itself."""

    @abstractmethod
    def upload_batch(self, hosts: Sequence[HostArray]) -> list[Array]:
        """Upload several arrays, overlapping with the work that is already queued."""

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """Wait for an array's values, and return them on the host. The CPU returns the array itself."""

    @abstractmethod
    def start_host_copy(self, arrays: Sequence[Array]) -> Callable[[], list[HostArray]]:
        """Copy the arrays as they are now. Any thread may call the result, once, to get the host copies."""

    @abstractmethod
    def write_rows(self, source: Array, target: HostArray, runs: Sequence[range]) -> Transfer:
        """Copy the rows of `source`, as they are now, to these row ranges of the contiguous `target`."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work and all transfers."""

    @abstractmethod
    def check_indices(
        self, indices: Array, allowed: range, error: Callable[[int], Exception], ignored: int | None = None
    ) -> None:
        """Raise `error(index)` for an index that is neither allowed nor ignored: now, or at a later read."""

    @abstractmethod
    def raise_async_error(self) -> None:
        """Raise what `check_indices` has found since it returned, without waiting if there is nothing."""

    @abstractmethod
    def timed(self) -> AbstractContextManager[Callable[[], float | None]]:
        """Time the work asked for in a block. The function gives its seconds, or None until it is done."""


def pair_rows(source: Array, target: HostArray, runs: Sequence[range]) -> Iterator[tuple[Array, HostArray]]:
    """Pair each run of `target`'s rows with as many of `source`'s next rows."""
    start = 0
    for run in filter(None, runs):
        yield source[start : start + len(run)], target[run.start : run.stop]
        start += len(run)
