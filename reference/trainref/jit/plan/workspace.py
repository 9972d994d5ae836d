"""The memory that a function's plans run in. All shapes share it, so it is as large as the largest."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from trainref.device.base import HostArray
from trainref.generators.references import Opaque
from trainref.jit.plan.memory import ALIGNMENT

# A run keeps its workspace until its backward pass. The second is for when one output is kept for good.
_WORKSPACES = 2


class Workspace(Opaque):
    def __init__(self) -> None:
        self.memory: HostArray = np.empty(0, np.uint8)
        # For each plan, its calls on this memory.
        self.bindings: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
        # Two threads may run backward through one retained graph.
        self.backward_lock = threading.Lock()
        self._holder: Callable[[], object] = lambda: None
        self._holder_lock = threading.Lock()

    def take(self, holder: object) -> bool:
        """If it is idle, make it the holder's for as long as that lives.

        No finalizer gives it back, since Python swallows a Ctrl-C that lands in one.
        """
        if not self._holder_lock.acquire(blocking=False):  # after a fork, a wait might never end
            return False
        try:
            if is_idle := self._holder() is None:
                self._holder = ref(holder)
            return is_idle
        finally:
            self._holder_lock.release()

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.memory.size:
            self.bindings.clear()
            self.memory = np.empty(0, np.uint8)  # free the old before taking the new
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
            self.memory = memory[-memory.ctypes.data % ALIGNMENT :]


def idle_workspaces() -> list[Workspace]:
    return [Workspace() for _ in range(_WORKSPACES)]
