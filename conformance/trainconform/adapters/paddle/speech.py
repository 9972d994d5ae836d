"""Imports PaddleSpeech's trainer, unchanged, without the rest of PaddleSpeech."""

import importlib
import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

from trainconform.adapters import install_command
from trainconform.backend import Missing

# Their __init__ files import dozens of audio libraries, which the trainer does not use.
_BARE_PACKAGES = ("", ".t2s", ".t2s.training", ".t2s.utils", ".t2s.datasets")


@dataclass(frozen=True)
class Classes:
    trainer: Any
    updater: Any
    snapshot: Any


def load() -> Classes:
    try:
        for suffix in _BARE_PACKAGES:
            _register_bare(f"paddlespeech{suffix}")
        return Classes(
            _training("trainer").Trainer,
            _training("updaters.standard_updater").StandardUpdater,
            _training("extensions.snapshot").Snapshot,
        )
    except ModuleNotFoundError as error:
        raise Missing(
            f"PaddleSpeech's trainer needs the module {error.name!r}. "
            f"Install it with: {install_command('paddle')}, and then: pip install --no-deps paddlespeech"
        ) from None


def _register_bare(name: str) -> None:
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(name=name)
    sys.modules[name] = importlib.util.module_from_spec(spec)


def _training(module: str) -> Any:
    return importlib.import_module(f"paddlespeech.t2s.training.{module}")
