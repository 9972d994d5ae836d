"""Programs declare variables by name. The values live in a Scope."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from trainref.device import as_dtype


@dataclass(frozen=True)
class Variable:
    """The name and element type of a value in a scope. `Block.create_var` makes one."""

    name: str
    dtype: np.dtype[Any]


class Block:
    """The variables of a program, by name."""

    def __init__(self) -> None:
        self.vars: dict[str, Variable] = {}

    def create_var(self, name: str, type: str = "float32") -> Variable:
        """Declare a variable; `type` is a dtype name. Declaring it again gives the same variable."""
        if not isinstance(name, str) or not name:
            raise ValueError(f"a variable's name must be a non-empty string, found {name!r}")
        dtype = as_dtype(type)
        variable = self.vars.setdefault(name, Variable(name, dtype))
        if variable.dtype != dtype:
            raise ValueError(f"variable {name!r} is already declared as {variable.dtype}, not {dtype}")
        return variable


class Program:
    """A block of variable declarations."""

    def __init__(self) -> None:
        self._block = Block()

    def global_block(self) -> Block:
        return self._block

    def current_block(self) -> Block:
        return self._block
