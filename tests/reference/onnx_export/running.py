"""Exporting a function, and comparing onnxruntime with eager mode."""

import numpy as np
import onnxruntime

import trainref
from trainref import nn
from trainref.static import InputSpec


class Lambda(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def exported(layer, folder, specs, **options):
    trainref.onnx.export(
        layer if isinstance(layer, nn.Layer) else Lambda(layer), folder / "model", specs, **options
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(folder / "model.onnx", settings, providers=["CPUExecutionProvider"])


def run(session, *arrays):
    return session.run(
        None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)}
    )


def assert_agrees(session, function, *arrays, tolerance=1e-5):
    """In values, dtypes and shapes, and in what the model declares of the shapes."""
    with np.errstate(all="ignore"):
        expected = function(*map(trainref.to_tensor, arrays))
    expected = [each.numpy() for each in (expected if isinstance(expected, list | tuple) else [expected])]
    found = run(session, *arrays)
    for place, (one, other) in enumerate(zip(found, expected, strict=True)):
        if other.dtype.kind == "f":
            np.testing.assert_allclose(
                one, other, tolerance, tolerance, err_msg=f"output {place}", strict=True
            )
        else:
            np.testing.assert_array_equal(one, other, f"output {place}", strict=True)
    named = {}
    for each, array in zip([*session.get_inputs(), *session.get_outputs()], [*arrays, *found], strict=True):
        for declared, size in zip(each.shape, array.shape, strict=True):
            assert size == (named.setdefault(declared, size) if isinstance(declared, str) else declared)


def check(function, folder, *arrays, **options):
    """Export for the shapes of these arrays, and compare on them."""
    session = exported(function, folder, [InputSpec(each.shape, each.dtype) for each in arrays])
    assert_agrees(session, function, *arrays, **options)


def floats(*shape):
    return np.asarray(np.random.default_rng(shape).normal(size=shape), "float32")
