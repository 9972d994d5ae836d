"""Reports each optimizer step of a PyTorch or trainref job, with fingerprints of the training state."""

from __future__ import annotations

import importlib
import sys
from typing import Any

_HOOKS = {
    "torch": ("pytorch", "install"),
    "torch._dynamo": ("pytorch", "hide_from_compiler"),
    "trainref.optimizer": ("reference", "install"),
    "trainref.amp": ("reference", "watch_scalers"),
    "trainref.jit": ("reference", "leave_calls_alone"),
}


def start() -> None:
    sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    """Hooks a framework once the job has imported it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        # Only a file's loader belongs to one module, and can be changed without affecting others.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            loader = spec.loader

            def exec_module(module: Any) -> None:
                del loader.exec_module
                loader.exec_module(module)
                _hook(name)

            loader.exec_module = exec_module
        return spec


def _hook(name: str) -> None:
    module, function = _HOOKS[name]
    try:
        getattr(importlib.import_module(f".{module}", __name__), function)()
    except Exception:  # an unknown version, or another package of that name
        return
