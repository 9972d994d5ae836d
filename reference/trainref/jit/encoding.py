"""A program as plain lists, dicts and values, and back. Decoding trusts nothing, and runs nothing."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from trainref.device import as_dtype
from trainref.jit.pytree import TENSOR, TreeSpec
from trainref.ops import OPERATORS
from trainref.serialization.errors import DamagedFileError
from trainref.static.program import KEY, REQUIRE, SIZE, Program, Ref, Step, Variable
from trainref.tensor import Tensor

_PLAIN = (type(None), int, float, str, np.generic)
_OWN_STEPS: dict[str, Any] = {
    KEY: lambda: None,
    SIZE: lambda x, axis: None,
    REQUIRE: lambda x, expected, place: None,
}


def encode(program: Program, results: TreeSpec, state_names: Mapping[str, str]) -> dict[str, Any]:
    """`state_names` gives the file's name for each tensor of the program's state."""
    return {
        "variables": {each.name: [each.dtype.name, list(each.shape)] for each in program.variables.values()},
        "feeds": program.feed_names,
        "state": dict(state_names),
        "steps": [
            {
                "operator": step.operator,
                "inputs": [_encoded(each) for each in step.inputs],
                "attributes": {name: _encoded(each) for name, each in step.attributes.items()},
                "output": step.outputs[0],
                "no_grad": step.no_grad,
            }
            for step in program.steps
        ],
        "results": _encoded_results(results, list(reversed(program.fetch_names))),
    }


def _encoded(value: Any) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, tuple):
        return [_encoded(item) for item in value]
    if isinstance(value, slice):
        return {"slice": _encoded((value.start, value.stop, value.step))}
    if isinstance(value, Ref):
        return {"value": value.name}
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if value is Ellipsis:
        return {"ellipsis": None}
    raise TypeError(f"a saved program cannot hold {value!r}")


def _encoded_results(tree: TreeSpec, names: list[str]) -> Any:
    if tree is TENSOR:
        return {"value": names.pop()}
    kind, content, children = tree
    if children is None:
        return {"plain": _encoded(content)}
    items = [_encoded_results(child, names) for child in children]
    if content is None:
        return {"list" if kind is list else "tuple": items}
    return {"dict": dict(zip(content, items, strict=True))}


def decode(data: Any, tensors: Mapping[str, Tensor]) -> tuple[Program, TreeSpec]:
    program = Program()
    for name, (dtype, shape) in data["variables"].items():
        program.variables[name] = Variable(name, as_dtype(dtype), tuple(shape))
    program.feed_names = list(data["feeds"])
    program.state = {name: tensors[saved] for name, saved in data["state"].items()}
    defined = {program.variables[name].name for name in (*program.feed_names, *program.state)}
    for entry in data["steps"]:
        attributes = {name: _decoded(each) for name, each in entry["attributes"].items()}
        inputs, outputs = _decoded(entry["inputs"]), (entry["output"],)
        step = Step(entry["operator"], inputs, attributes, outputs, entry["no_grad"])
        _check(step, defined)
        defined.update(step.outputs)
        program.steps.append(step)
    results = _decoded_results(data["results"], program.fetch_names)
    if undefined := set(program.fetch_names) - defined.intersection(program.variables):
        raise DamagedFileError(f"its program returns {min(undefined)!r}, which it does not compute")
    return program, results


def _check(step: Step, defined: set[str]) -> None:
    if step.operator not in OPERATORS and step.operator not in _OWN_STEPS:
        raise DamagedFileError(f"its program has the operator {step.operator!r}, which this trainref lacks")
    function = _OWN_STEPS.get(step.operator) or OPERATORS[step.operator].forward
    inspect.signature(function).bind(*step.inputs, **step.attributes)
    if undefined := set(step.reads()) - defined:
        raise DamagedFileError(f"its program reads {min(undefined)!r} before computing it")


def _decoded(data: Any) -> Any:
    if isinstance(data, _PLAIN):
        return data
    if isinstance(data, list):
        return tuple(map(_decoded, data))
    ((tag, content),) = data.items()
    if tag == "slice":
        return slice(*_decoded(content))
    if tag == "dtype":
        return as_dtype(content)
    return {"value": Ref(content), "ellipsis": ...}[tag]


def _decoded_results(data: Any, names: list[str]) -> TreeSpec:
    ((tag, content),) = data.items()
    if tag == "value":
        names.append(content)
        return TENSOR
    if tag == "plain":
        return object, _decoded(content), None
    if tag == "dict":
        return dict, tuple(content), tuple(_decoded_results(item, names) for item in content.values())
    return {"list": list, "tuple": tuple}[tag], None, tuple(_decoded_results(item, names) for item in content)
