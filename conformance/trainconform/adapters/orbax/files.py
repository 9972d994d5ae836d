"""Trees of arrays through Orbax's StandardCheckpointer. Plain JAX has no model to load them into."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import numpy as np
import orbax.checkpoint as ocp

from trainconform.backend import Array, Net, StatePart, Unsupported


def _no_models() -> Unsupported:
    return Unsupported("Orbax and plain JAX have no models with state dicts", lacking_in="framework")


class Files(StatePart):
    # JAX has no 64-bit types by default.
    dtypes = ("float32", "float16", "bfloat16", "complex64", "int32", "int16", "int8", "uint8", "bool")
    suffixes = (".orbax",)

    def build(self, net: Net) -> NoReturn:
        raise _no_models()

    def read(self, model: Any) -> NoReturn:
        raise _no_models()

    def get_state(self, model: Any) -> NoReturn:
        raise _no_models()

    def set_state(self, model: Any, state: Mapping[str, Any]) -> NoReturn:
        raise _no_models()

    def tensor(self, array: Array) -> Any:
        return jax.device_put(array.copy())

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def save(self, state: Any, path: str) -> None:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, state)

    def load(self, path: str) -> Any:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path)
