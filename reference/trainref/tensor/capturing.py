"""How tensors and layers report to a capture that is under way."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from trainref import rng
from trainref.ops import Operator
from trainref.tensor.core import Tensor
from trainref.tensor.sym_int import SymInt

# The attributes that a deferred call changes, each with the class that has it.
Changes: TypeAlias = Sequence[tuple[type, str]]
GRADIENTS: Changes = ((Tensor, "grad"),)


class CaptureError(RuntimeError):
    """The code does something that a captured program could not repeat."""


class NeedsEagerError(CaptureError):
    """`to_static` runs such code eagerly. The message names what the code does."""


class CaptureHooks(Protocol):
    """What tensors, layers and optimizers tell a capture. `static.recorder.Recorder` implements it."""

    @property
    def is_building(self) -> bool: ...
    @property
    def takes_calls(self) -> bool: ...
    def apply(self, operator: Operator, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Tensor: ...
    def apply_py_layer(self, layer: type, args: tuple[Any, ...], options: dict[str, Any]) -> Any: ...
    def add_call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        changes: Changes,
        example: Callable[[], Tensor] | None = None,
    ) -> Any: ...
    def add_constant(self, tensor: Tensor) -> None: ...
    def add_objective(self, loss: Tensor, parameters: Sequence[Tensor], step: Callable[[], None]) -> None: ...
    def check_masks(self, indices: Sequence[Tensor]) -> None: ...
    def check_readable(self, tensor: Tensor) -> None: ...
    def next_key(self) -> SymInt: ...
    def release(self, tensor: Tensor) -> None: ...
    def shape_of(self, symbol: Tensor) -> list[Any]: ...


class _CurrentCapture(threading.local):
    recorder: CaptureHooks | None = None


current = _CurrentCapture()


def next_key() -> int | SymInt:
    """Return the key for a random draw: in a capture, one that every run draws anew."""
    return rng.next_key() if current.recorder is None else current.recorder.next_key()


def defer(function: Callable[..., None], *args: Any, changes: Changes = ()) -> bool:
    """If `to_static` is capturing, have each run of the program make this call, and return True."""
    if (recorder := current.recorder) is None or not recorder.takes_calls:
        return False
    recorder.add_call(function, args, changes)
    return True


def require_eager(what: str) -> None:
    """If `to_static` is capturing, have it run the code eagerly. Any other capture raises."""
    if current.recorder is not None and current.recorder.takes_calls:
        raise NeedsEagerError(what)
    refuse(what)


def refuse(what: str) -> None:
    """Raise if a capture is under way, since it would miss `what`."""
    if current.recorder is not None:
        raise CaptureError(f"{what} cannot be captured in a program; do it outside the captured code")
