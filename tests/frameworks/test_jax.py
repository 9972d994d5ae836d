"""The adapters on JAX: Keras and Orbax."""

import os
import subprocess
import sys

import pytest

from verdicts import judge_all


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("keras", "orbax")]
)
def test_loading_the_adapter_leaves_jax_unstarted_and_so_safe_to_fork(backend):
    code = (
        f"import psutil, jax._src.xla_bridge, trainconform.adapters.{backend} as adapter; "
        f"adapter.{backend.title()}Backend(); "
        "print(jax._src.xla_bridge.backends_are_initialized(), psutil.Process().num_threads())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "1"], done.stderr


SHARING = """
import os
from pathlib import Path
import jax.numpy as jnp
from trainconform.adapters.jax_cache import SharedJit, share_compiled_code

folder, traces = share_compiled_code(), []

def scaled(factor, size):
    function = SharedJit(lambda values: traces.append(1) or factor * values.sum(), factor)
    print(int(function(jnp.ones(size))), len(traces))

scaled(2, 3), scaled(2, 3), scaled(5, 3), scaled(2, 4), scaled(5, 3)

# Another child begins to store the same code, and is killed, just before this one's draft gets its name.
def replace(draft, path):
    Path.replace = lambda other, path: other.write_bytes(b"")
    scaled(7, 3)
    os.replace(draft, path)

Path.replace = replace
scaled(7, 3), scaled(7, 3)
"""


@pytest.mark.orbax
def test_shared_code_is_traced_once_for_each_constant_and_shape_and_stored_whole():
    done = subprocess.run([sys.executable, "-c", SHARING], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["6 1", "6 1", "15 2", "8 3", "15 3", *["21 5"] * 3], done.stderr


@pytest.mark.orbax
def test_the_order_after_a_restart_rests_on_what_grain_does():
    (result,) = judge_all("frameworks.altered_orbax:RestoresNoIterator", "resume.data-order")
    assert result.outcome == "violation", result.message
    assert "step 6, samples" in result.message
