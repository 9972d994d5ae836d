"""Parameter groups: which tensors an optimizer trains, and with what options."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from trainref import arguments
from trainref.arguments import check_type
from trainref.device import is_floating
from trainref.tensor import Tensor

Parameters: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]


@dataclass
class ParamGroup:
    """Parameters that share their options. The option `learning_rate` multiplies the optimizer's rate."""

    parameters: list[Tensor]
    options: dict[str, Any]


def make_groups(parameters: Parameters | None, defaults: Mapping[str, Any]) -> list[ParamGroup]:
    """Return the groups for a list of tensors, or for a list of dicts with "params" and options."""
    if parameters is None or isinstance(parameters, Mapping):
        raise TypeError("parameters must be a list of tensors, like model.parameters(), or a list of dicts")
    entries = _ordered(parameters)
    if not any(isinstance(entry, Mapping) for entry in entries):
        entries = [{"params": entries}]
    groups = [_make_group(entry, {"learning_rate": 1.0, **defaults}) for entry in entries]
    listed = [parameter for group in groups for parameter in group.parameters]
    if not listed:
        raise ValueError("the optimizer was given no parameters")
    if len(set(listed)) != len(listed):
        raise ValueError("a parameter is in more than one group")
    return groups


def _ordered(parameters: Iterable[Any]) -> list[Any]:
    # A set's order differs from run to run, and a tensor would be read row by row.
    if isinstance(parameters, set | frozenset | Tensor) or not isinstance(parameters, Iterable):
        raise TypeError(f"parameters must be a list, found {type(parameters).__name__}")
    return list(parameters)


def _make_group(entry: Any, defaults: Mapping[str, Any]) -> ParamGroup:
    if not isinstance(entry, Mapping) or "params" not in entry:
        raise TypeError("each parameter group must be a dict with the key 'params'")
    if unknown := [key for key in entry if key != "params" and key not in defaults]:
        raise ValueError(f"a parameter group has the unknown options {unknown}; expected {list(defaults)}")
    parameters = [entry["params"]] if isinstance(entry["params"], Tensor) else _ordered(entry["params"])
    for parameter in parameters:
        check_type("a parameter", parameter, Tensor)
        if not is_floating(parameter.dtype) or parameter.node is not None:
            raise ValueError("a parameter must be a float tensor that was not computed from other parameters")
    options = {name: _checked(name, entry.get(name, default)) for name, default in defaults.items()}
    # A weight that two models share comes twice, and must be updated once.
    return ParamGroup(list(dict.fromkeys(parameters)), options)


def _checked(name: str, value: Any) -> Any:
    if name == "grad_clip":
        if value is not None and not callable(value):
            raise TypeError(f"grad_clip must be an nn.ClipGradByGlobalNorm, found {value!r}")
        return value
    if name in ("beta1", "beta2"):
        return arguments.number(name, value, high=1, below=True)
    return arguments.number(name, 0 if value is None and name == "weight_decay" else value)
