"""Running a program step by step on tensors, as its Python did: with gradients, or into another capture."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from trainref.ops import OPERATORS
from trainref.static.program import CALL, KEY, PY_LAYER, REQUIRE, SIZE, Program, Step, Variable
from trainref.tensor import Tensor, autocast, capturing, dispatch, no_grad


def replay(program: Program, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Return the fetched values, given a tensor for each feed and each name of the state."""
    values: dict[str, Any] = dict(tensors)
    last_reader = {name: step for step in program.steps for name in step.reads()}
    # The program has its casts among its steps.
    with autocast.suspended() if program.has_half_precision() else autocast.using(None):
        for step in program.steps:
            gives_tensor = step.outputs[0] in program.variables
            with no_grad() if step.no_grad else nullcontext():
                result = _run(step, *step.arguments(values), gives_tensor)
            values.update(zip(step.outputs, result if isinstance(result, tuple) else [result], strict=True))
            for name in step.reads():
                if last_reader[name] is step and name not in program.fetch_names:
                    values.pop(name, None)
    return [values[name] for name in program.fetch_names]


def _run(step: Step, inputs: tuple[Any, ...], attributes: dict[str, Any], gives_tensor: bool) -> Any:
    if step.operator == KEY:
        return capturing.next_key()
    if step.operator == SIZE:
        return inputs[0].shape[attributes["axis"]]
    if step.operator == REQUIRE:
        return _require(inputs[0], **attributes)
    if step.operator == CALL:
        return attributes["function"](*inputs)
    if step.operator == PY_LAYER:
        with autocast.using(attributes.get("autocast")):
            return attributes["layer"].apply(*inputs, **dict(attributes["options"]))
    operator = OPERATORS[step.operator]
    return dispatch.apply(operator, *inputs, **attributes) if gives_tensor else operator.forward(*inputs)


def _require(found: Any, expected: int, place: str) -> None:
    if found == expected:
        return
    if isinstance(expected, bool):
        raise ValueError(
            f"these shapes do not fit the program: {place} compares sizes, and its answer is not what it was "
            "at the capture"
        )
    raise ValueError(
        f"these shapes do not fit the program: {place} needs a size as a Python number, which was {expected} "
        f"at the capture and is {found} now. To keep it dynamic, pass x.shape[i] on as it is, without len(), "
        "int(), range(), a float, / or **."
    )


def check_fits(variable: Variable, tensor: Tensor) -> None:
    """Raise unless the tensor is one that the variable can stand for."""
    sizes = zip(variable.shape, tensor.shape, strict=False)
    if len(variable.shape) != tensor.ndim or any(want is not None and want != size for want, size in sizes):
        raise ValueError(f"{variable.name} has the shape {tensor.shape}; expected {list(variable.shape)}")
    if tensor.dtype != variable.dtype:
        raise TypeError(f"{variable.name} has dtype {tensor.dtype}; expected {variable.dtype}")
