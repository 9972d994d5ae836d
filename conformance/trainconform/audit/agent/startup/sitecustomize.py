"""Python imports this at startup, because the audit puts its folder on PYTHONPATH."""

from __future__ import annotations

import importlib.util
import sys

_FOLDER = __file__.rpartition("/")[0]
_PACKAGE = "_trainconform_agent"


def _load_shadowed_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError:
        sys.modules[__name__] = ours


def _start_agent() -> None:
    spec = importlib.util.spec_from_file_location(_PACKAGE, f"{_FOLDER.rpartition('/')[0]}/__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[_PACKAGE] = agent = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(agent)
    agent.start()


if __name__ == "sitecustomize":
    _load_shadowed_sitecustomize()
    _start_agent()
