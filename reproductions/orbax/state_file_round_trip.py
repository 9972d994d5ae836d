"""Orbax refuses a tree that has an array with no elements.

Needs orbax-checkpoint 0.12.13. Exits with 0 if that shows.
"""

import sys
import tempfile

import jax.numpy as jnp
import orbax.checkpoint as ocp

with tempfile.TemporaryDirectory() as scratch, ocp.StandardCheckpointer() as checkpointer:
    try:
        checkpointer.save(f"{scratch}/tree", {"empty": jnp.zeros((0, 3))})
        shown = False
    except ValueError as error:
        print(f"raised {error!r}")
        shown = "zero size" in str(error)
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
