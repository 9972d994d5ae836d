"""Keras 3.16.0: Adam's small updates leave half-precision variables where they were. In bfloat16 all do.

Exits with 0 if that shows.
"""

import os
import sys

os.environ["KERAS_BACKEND"] = "jax"

import keras


def after_100_steps(dtype, rate):
    weight = keras.Variable([1.5], dtype=dtype)
    optimizer = keras.optimizers.Adam(rate)
    for _ in range(100):
        optimizer.apply([keras.ops.ones([1], dtype)], [weight])
    return float(weight.value[0])


full, *halves = (after_100_steps(dtype, 2e-4) for dtype in ("float32", "float16", "bfloat16"))
print(f"from 1.5, float32 reaches {full:.3f}, and float16 and bfloat16 reach {halves}")
large, beta_2 = after_100_steps("bfloat16", 0.1), float(keras.ops.cast(0.999, "bfloat16"))
print(f"at a rate of 0.1 bfloat16 reaches {large}; Adam casts beta_2 to it, which gives {beta_2}")
if full > 1.49 or [*halves, large] != [1.5] * 3:
    sys.exit("no update was lost")
print("reproduced")
