"""set_state_tree passes over a missing variable in silence.

Needs keras 3.16.0 and jax. Exits with 0 if that shows.
"""

import os
import sys
import warnings

os.environ["KERAS_BACKEND"] = "jax"
import keras
import numpy as np

model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, name="dense")], name="net")
state = {"trainable_variables": {"net": {"dense": {"kernel": np.full((2, 1), 7, "float32")}}}}  # no bias
with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    returned = model.set_state_tree(state)
print(f"it returned {returned}, with the warnings {said}")
shown = returned is None and not said and (model.get_weights()[0] == 7).all()
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
