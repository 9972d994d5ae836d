"""The compiled code that the child processes of an adapter on JAX share."""

import hashlib
import pickle
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from trainconform.adapters.common import import_ahead

# JAX imports this when it first lowers a function.
import_ahead("jaxlib.mlir.dialects.mhlo")

OPTION = "JAX runs on the CPU, with a persistent compilation cache outside the run's folder."


def share_compiled_code() -> Any:
    """Return the cache's temporary folder; keep a reference to it. This does not start JAX's backend."""
    folder = tempfile.TemporaryDirectory(prefix="jax-cache-")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return folder


def look_for_plugins() -> None:
    """JAX reads every installed package's metadata for them as it starts. If there are none, do that now."""
    if not (entry_points(group="jax_plugins") or find_spec("jax_plugins")):
        with suppress(AttributeError, ImportError):
            import_module("jax._src.xla_bridge")._discover_and_register_pjrt_plugins()


class SharedJit:
    """Like `jax.jit`, but a later process skips the tracing and lowering too, which JAX's own cache repeats.

    The repr of `constants` must tell apart all that the function depends on besides its arguments.
    """

    def __init__(self, function: Callable[..., Any], constants: object) -> None:
        self._function, self._constants = function, constants
        self._compiled: dict[str, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten(arguments)
        key = repr((self._function.__qualname__, self._constants, tree, [*map(jax.typeof, leaves)]))
        if key not in self._compiled:
            self._compiled[key] = self._load_or_compile(key, arguments)
        return self._compiled[key](*arguments)

    def _load_or_compile(self, key: str, arguments: tuple[Any, ...]) -> Any:
        path = Path(jax.config.jax_compilation_cache_dir, hashlib.sha256(key.encode()).hexdigest())
        if path.exists():
            stored = pickle.loads(path.read_bytes())
            return serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])

        def renamed(*traced: Any) -> Any:
            return self._function(*traced)

        # So that JAX's own cache misses: code that was loaded from there is broken once serialized again.
        renamed.__name__ = f"shared_{uuid.uuid4().hex}"
        compiled = jax.jit(renamed).lower(*arguments).compile()
        # Other children may store the same code at this moment.
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        # A clause may have filled the disk, or may kill us here.
        with suppress(OSError):
            draft.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
            draft.replace(path)
        return compiled
