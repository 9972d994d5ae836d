"""Look-ups that every new process of Lightning repeats, and that take a fifth of a short job."""

import functools
import inspect
import types
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from numbers import Number

import torch

from trainconform.adapters.common import import_ahead

_CONTAINERS = (dict, OrderedDict, list, tuple, set)
_SCALARS = (bool, int, float, str, types.NoneType, torch.dtype, torch.device)
_CALLABLES = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, inspect.Signature)


def fill_caches() -> None:
    import_ahead("fsspec.implementations.chained")
    _read_package_metadata()
    _check_subclasses()


def _read_package_metadata() -> None:
    registry = vars(import_module("lightning.fabric.utilities.registry"))
    registry["entry_points"] = functools.cache(registry["entry_points"])
    for package in ("pytorch", "fabric"):
        registry["entry_points"](group=f"lightning.{package}.callbacks_factory")
    # Each looks its package up when it is first tested.
    requirement = import_module("lightning_utilities.core.imports").RequirementCache
    for module in ("lightning.fabric.accelerators.xla", "torchmetrics.metric"):
        for each in vars(import_module(module)).values():
            if isinstance(each, requirement):
                bool(each)


def _check_subclasses() -> None:
    """The first `isinstance` of a type with an abstract class asks all of that class's subclasses."""
    logged = import_module("lightning.pytorch.trainer.connectors.logger_connector.result")
    others = (torch.Tensor, torch.nn.Sequential, logged._Sync, logged._Metadata)
    for abstract in (import_module("torchmetrics").Metric, Mapping, Sequence, Iterable, Number):
        for kind in (*_CONTAINERS, *_SCALARS, *_CALLABLES, *others):
            issubclass(kind, abstract)
