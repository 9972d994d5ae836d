"""A compilation cache that the child processes of an adapter on JAX share."""

import tempfile
from typing import Any

import jax

OPTION = "JAX runs on the CPU, with a persistent compilation cache outside the run's folder."


def share_compiled_code() -> Any:
    """Return the cache's temporary folder; keep a reference to it. This does not start JAX's backend."""
    folder = tempfile.TemporaryDirectory(prefix="jax-cache-")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    return folder
