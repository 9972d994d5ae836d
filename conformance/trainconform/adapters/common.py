"""Helpers that the shipped adapters share."""

import importlib
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import ModuleType

from trainconform.backend import Backend

# The fields of `Plan` that the `parallel.*` clauses ask of a trainer.
RANK_TRAINER_SUPPORTS = ("hooks", "save_every", "keep", "resume", "shuffle", "dropout")


def installed_versions(*packages: str) -> dict[str, str]:
    """The version of each of these packages that is installed."""
    versions = {}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def import_ahead(*modules: str) -> None:
    """Import once, before the forks, what a framework would import in each of them if it is installed."""
    for module in modules:
        # What a missing or broken module means is left to the framework.
        with suppress(Exception):
            importlib.import_module(module)


def read_lacks(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """`framework_lacks` and `adapter_lacks`."""
    tables = tomllib.loads(path.read_text("utf-8"))
    return tables.get("framework", {}), tables.get("adapter", {})


def use_s3fs(backend: Backend) -> ModuleType:
    """`Backend.use_store` for a framework that reaches S3 through fsspec."""
    backend.packages = {**backend.packages, **installed_versions("s3fs")}
    return importlib.import_module("s3fs")


class WithOption(Backend):
    """A mixin for a backend that has an `Option` turned on. List it before the default backend.

    Run such a class as module:Class to see the option's effect on all clauses. Its report names the
    option, and the default backend's known deviations do not apply to it.
    """

    def __init_subclass__(cls) -> None:
        target = f"{cls.__module__}:{cls.__name__}"
        chosen = [option.name for option in cls.documented_options if option.backend == target]
        cls.options = (*cls.options, *chosen)
        cls.documented_options, cls.known_deviations = (), None
