"""Seeded random indexing expressions read and write in onnxruntime as they do in NumPy."""

import random

import numpy as np
import pytest

import trainref
from reference.onnx_export.running import assert_agrees, exported, floats
from trainref.static import InputSpec

SHAPE = (2, 3, 3, 3)


def random_part(draw):
    def bound():
        return draw.choice([None, None, draw.randint(-6, 6), draw.choice([-(2**40), 2**31 - 1, 2**70])])

    def array(shape, values):
        return np.array(draw.choices(values, k=int(np.prod(shape))), type(values[0])).reshape(shape)

    return draw.choice(
        [
            *(None, ..., draw.randint(-2, 1), slice(None), draw.random() < 0.8),
            *(slice(bound(), bound(), draw.choice([None, 1, 2, -1, -2, 5])) for _ in range(3)),
            *(array(draw.choice([(), (1,), (2,), (2,), (3, 1), (0,)]), [-2, -1, 0, 1]) for _ in range(3)),
            array(draw.choice([(3,), (3, 3)]), [True, False]),
        ]
    )


def random_keys(seed, shapes, count=25):
    draw, keys = random.Random(seed), []
    while len(keys) < count:
        key = tuple(random_part(draw) for _ in range(draw.randint(0, 4)))
        try:
            for shape in shapes:
                np.zeros(shape)[key]
        except IndexError:
            continue
        # A capture with free sizes refuses masks.
        if len(shapes) == 1 or all(np.asarray(part).dtype != bool for part in key):
            keys.append(key)
    return keys


@pytest.mark.parametrize("seed", range(12))
def test_reading(tmp_path, seed):
    # The sizes at which an export tries a layer, and then others.
    shapes, spec = (
        ([SHAPE], SHAPE) if seed % 2 else ([SHAPE, (3, 4, 3, 4), (5, 2, 3, 6)], (None, None, 3, None))
    )
    keys = random_keys(seed, shapes)
    session = exported(lambda x: [x[key] for key in keys], tmp_path, [InputSpec(spec)])
    for x in (floats(*shape) for shape in shapes):
        assert_agrees(session, lambda _, x=x: [trainref.to_tensor(x[key]) for key in keys], x, tolerance=0)


@pytest.mark.parametrize("seed", range(100, 104))
def test_writing(tmp_path, seed):
    def function(x):
        copies = [x.clone() for _ in keys]
        for place, (copy, key) in enumerate(zip(copies, keys, strict=True)):
            copy[key] = x[key] * 2 if place % 2 else 9
        return copies

    keys = random_keys(seed, [SHAPE])
    assert_agrees(exported(function, tmp_path, [InputSpec(SHAPE)]), function, floats(*SHAPE), tolerance=0)


def test_indices_that_are_inputs(tmp_path):
    def function(x, rows, columns):
        return x[rows], x[rows, :, columns], x[:, 0, columns], x[rows[0], ..., None, columns]

    specs = [InputSpec([None, 2, 3]), InputSpec([None, 1], "int32"), InputSpec([None], "uint8")]
    arrays = floats(4, 2, 3), np.array([[-4], [3], [0]], "int32"), np.array([2, 0], "uint8")
    assert_agrees(exported(function, tmp_path, specs), function, *arrays)
