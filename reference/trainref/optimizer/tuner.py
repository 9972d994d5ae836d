"""Autotune's `kernel` section: real steps take turns among the kernel's variants, and the fastest is kept.

All variants give the same bits, so the choice is no part of an optimizer's state.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from trainref import autotune
from trainref.device import Device, cpu_kernels
from trainref.device.base import AdamUpdate


class _KernelTrial(NamedTuple):
    variant: str
    elements: int
    seconds: Callable[[], float | None]


class KernelTuner:
    def __init__(self) -> None:
        self.variant: str | None = None
        self._device_name = ""
        self._steps = 0
        self._unread: deque[_KernelTrial] = deque()
        self._best_seconds: dict[str, float] = {}  # for one element; a first call's set-up drops out

    def __reduce__(self) -> tuple[object, ...]:
        return KernelTuner, ()  # a GPU's timers cannot be copied

    def run(self, device: Device, updates: Sequence[AdamUpdate]) -> None:
        if device.name != self._device_name:
            self._device_name, self._steps, self._unread, self._best_seconds = device.name, 0, deque(), {}
        self._steps += 1
        self._read_trials()
        variants = device.kernels.adam_variants
        first, last = autotune.setting("kernel", "tuning_range")
        if autotune.setting("kernel", "enable") and first <= self._steps <= last:
            self.variant = variants[(self._steps - max(first, 1)) % len(variants)]
            with device.timed() as seconds:
                device.kernels.adam(updates, self.variant)
            elements = sum(update.weight.size for update in updates)
            self._unread.append(_KernelTrial(self.variant, elements, seconds))
        else:
            self.variant = min(self._best_seconds, key=self._best_seconds.__getitem__, default=variants[0])
            device.kernels.adam(updates, self.variant)

    def is_settled_on_compiled(self) -> bool:
        """Whether the last step ran the CPU's compiled loop, and the next one would."""
        if self.variant != cpu_kernels.COMPILED or self._unread:
            return False
        if self._best_seconds and min(self._best_seconds.values()) < self._best_seconds.get(self.variant, 1):
            return False
        return (
            not autotune.setting("kernel", "enable")
            or self._steps >= autotune.setting("kernel", "tuning_range")[1]
        )

    def run_compiled(self, updates: Sequence[tuple[Any, ...]]) -> bool:
        """As `cpu_kernels.try_adam`."""
        is_taken = cpu_kernels.try_adam(updates)
        self._steps += is_taken
        return is_taken

    def _read_trials(self) -> None:
        """Take in the trials that have ended. Waiting for the others would stall a GPU."""
        while self._unread and (seconds := self._unread[0].seconds()) is not None:
            trial = self._unread.popleft()
            each = seconds / max(trial.elements, 1)
            self._best_seconds[trial.variant] = min(each, self._best_seconds.get(trial.variant, each))
