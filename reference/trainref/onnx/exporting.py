"""A layer's eval-mode program as a checked ONNX file. The `onnx` library is imported only here, on use."""

from typing import Any

from trainref.device import DType
from trainref.jit import exporting
from trainref.jit.capture import Capture
from trainref.jit.pytree import TENSOR
from trainref.jit.saving import file_name
from trainref.jit.static_function import Specs
from trainref.nn import Layer
from trainref.onnx.graph import ExportError, Size, Value
from trainref.onnx.translator import Translator
from trainref.storage import PathArgument, locate, storage_of

# The nodes that translations use mean the same in all of these.
OPSETS = range(18, 23)
_MAX_BYTES = 2**31 - 1  # protobuf's limit for one message
_SUFFIX = ".onnx"


def export(
    layer: Layer, path: PathArgument, input_spec: Specs | None = None, opset_version: int = 18
) -> None:
    """Write what the layer computes in eval mode to `path` + ".onnx".

    `input_spec` has a static.InputSpec, or an example tensor, for each input. By default it is the one that
    `to_static` was given.
    """
    onnx = _library()
    name, layer = file_name(path, _SUFFIX), exporting.inner_layer(layer)
    if not isinstance(opset_version, int) or opset_version not in OPSETS:
        raise ValueError(f"opset_version is {opset_version!r}; expected {OPSETS[0]} to {OPSETS[-1]}")
    captured = exporting.export(layer, input_spec)
    exporting.refuse_unused_inputs(captured.program)
    translated = Translator(captured.program, _output_names(captured))
    model = _model(onnx, translated, type(layer).__name__, opset_version)
    _check_size(model.ByteSize())
    content = model.SerializeToString()
    onnx.checker.check_model(content, full_check=True)
    target = locate(name)
    with storage_of(target).replace(target) as file:
        file.write(content)


def _library() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise ImportError(
            f'the onnx library is missing ({error}). In a clone of trainconform, run: pip install ".[onnx]"'
        ) from error
    return onnx


def _output_names(captured: Capture) -> list[str]:
    if captured.results is TENSOR:
        return ["output"]
    _, keys, children = captured.results
    if keys and all(child is TENSOR for child in children):
        return [str(key) or "output" for key in keys]
    return [f"output_{number}" for number in range(len(captured.program.fetch_names))]


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ExportError(
            f"the model takes {size:,} bytes, and an ONNX file holds {_MAX_BYTES:,}. Export it in parts, "
            "or use jit.save."
        )


def _model(onnx: Any, translated: Translator, title: str, opset_version: int) -> Any:
    helper = onnx.helper
    nodes, arrays = translated.graph.needed_for(output.name for output in translated.outputs)
    _check_size(sum(array.nbytes for array in arrays.values()))  # before they are copied
    size_names: dict[Size, str] = {}

    def type_code(dtype: DType) -> Any:
        return helper.np_dtype_to_tensor_dtype(dtype)

    def declared(value: Value) -> Any:
        shape = [
            size_names.setdefault(size, f"{value.name}_size_{axis}") if isinstance(size, Value) else size
            for axis, size in enumerate(value.shape)
        ]
        return helper.make_tensor_value_info(value.name, type_code(value.dtype), shape)

    graph = helper.make_graph(
        [
            helper.make_node(
                kind,
                inputs,
                [output],
                name=output,
                **{key: type_code(value) if key == "to" else value for key, value in attributes.items()},
            )
            for kind, inputs, output, attributes in nodes
        ],
        title,
        [*map(declared, translated.inputs)],
        [*map(declared, translated.outputs)],
    )
    opsets = [helper.make_opsetid("", opset_version)]
    # The library's default is its newest format, which older runtimes refuse.
    version = helper.find_min_ir_version_for(opsets)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="trainref")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()
    )
    return model
