"""Hooks trainref."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from . import digests
from .framework import SAMPLE, Framework
from .hooks import Hooks
from .watcher import Watcher


class Reference(Framework):
    def __init__(self, trainref: Any) -> None:
        self._trainref = trainref
        optimizers = sys.modules["trainref.optimizer"]
        self.tensor, self.module = trainref.Tensor, sys.modules["trainref.nn.layer"].Layer
        self.optimizer, self.schedulers = optimizers.Optimizer, (optimizers.lr.LRScheduler,)

    def fingerprint(self, tensor: Any) -> Any:
        array = tensor.array
        return float(array.item()) if array.size == 1 else digests.of_array(array)

    def sample(self, tensor: Any) -> list[float]:
        return list(tensor.array.reshape(-1)[:: tensor.array.size // SAMPLE + 1].tolist())

    def address(self, tensor: Any) -> int:
        return id(tensor.array)

    def is_zero(self, tensor: Any) -> bool:
        return not tensor.array.any()

    def members(self, module: Any) -> Iterator[tuple[str, str, Any]]:
        for path, layer in module.named_sublayers(include_self=True):
            for name, value in vars(layer).items():
                if isinstance(value, self.tensor):
                    role = "buffer" if name in layer._saved_buffers else "unsaved"
                    is_parameter = isinstance(value, sys.modules["trainref.tensor.parameter"].Parameter)
                    yield "parameter" if is_parameter else role, f"{path}.{name}".lstrip("."), value

    def parameters(self, optimizer: Any) -> list[Any]:
        return list(vars(optimizer).get("_slots", ()))

    def scaler_fields(self, scaler: Any) -> dict[str, Any]:
        names = ("scale", "incr_count", "decr_count") if scaler.is_enable() else ()
        return {name: getattr(scaler._schedule, name) for name in names}

    def rates(self, optimizer: Any) -> dict[str, Any]:
        if optimizer._schedule is not None:
            return {"lr": optimizer._schedule.last_lr}
        return {"lr": optimizer._given_rate if optimizer._set_rate is None else optimizer._set_rate}

    def slots(self, optimizer: Any, parameter: Any) -> dict[str, Any]:
        return dict(optimizer._slots[parameter])

    def generators(self) -> dict[str, tuple[str, int | None]]:
        state = self._trainref.get_rng_state()
        return {"trainref's global generator": (f"/{state['seed']} {state['draws']}", None)}

    def records_gradients(self) -> bool:
        return bool(self._trainref.is_grad_enabled())


def install() -> None:
    framework = Reference(sys.modules["trainref"])
    watcher = Watcher(framework)
    capturing = sys.modules["trainref.tensor.capturing"]
    hooks = Hooks(watcher, lambda: capturing.current.recorder is not None, watcher.quietly)
    optimizer: Any = framework.optimizer
    step = optimizer.step

    @functools.wraps(step)
    def watched_step(self: Any) -> None:
        watcher.quietly(watcher.before_step, self)
        step(self)
        watcher.quietly(watcher.after_step, self)

    optimizer.step = watched_step
    for kind in (optimizer, *framework.schedulers):
        hooks.constructor(kind)
    if "trainref.jit" not in sys.modules:
        hooks.module_call(framework.module)
    hooks.backward(framework.tensor)
    _watch_captured_steps(framework, capturing)
    hooks.before(optimizer, "state_dict", watcher.saves)
    hooks.before(framework.module, "state_dict", watcher.may_save)
    hooks.before(framework.module, "set_state_dict", watcher.loads)


def _watch_captured_steps(framework: Reference, capturing: Any) -> None:
    """In a step that to_static captures, the watched calls are made by each run, and not by the capture."""
    optimizer: Any = framework.optimizer
    tensor: Any = framework.tensor
    step, backward, defer = optimizer.step, tensor.backward, capturing.defer
    changes, gradients = sys.modules[optimizer.__module__].STEP_CHANGES, capturing.GRADIENTS

    @functools.wraps(step)
    def deferred_step(self: Any) -> None:
        if not defer(step, self, changes=changes):
            step(self)

    @functools.wraps(backward)
    def deferred_backward(self: Any, grad_tensor: Any = None, retain_graph: bool = False) -> None:
        if not defer(backward, self, grad_tensor, retain_graph, changes=gradients):
            backward(self, grad_tensor, retain_graph)

    optimizer.step, tensor.backward = deferred_step, deferred_backward


def watch_scalers() -> None:
    """`trainref.amp` finishes loading after the optimizers, which it imports."""
    Reference.scalers = (sys.modules["trainref.amp"].GradScaler,)


def leave_calls_alone() -> None:
    """to_static guards on all that a call reads, which would include the watcher."""
    layer = sys.modules["trainref.nn.layer"].Layer
    layer.__call__ = getattr(layer.__call__, "__wrapped__", layer.__call__)
