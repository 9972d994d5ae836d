"""A layer's programs and tensors in one file. docs/reference-graphs.md describes it."""

from typing import Any

from trainref import serialization
from trainref.jit.encoding import decode, encode
from trainref.jit.exporting import export, inner_layer, refuse_unused_inputs
from trainref.jit.static_function import Specs
from trainref.jit.translated_layer import ModeProgram, TranslatedLayer
from trainref.nn import Layer, Parameter
from trainref.serialization.errors import DamagedFileError, NewerFormatError, check_version
from trainref.serialization.files import as_file_name, is_folder_name
from trainref.storage import PathArgument
from trainref.tensor import Tensor

_VERSION = 1
_SUFFIX = ".trainref"
_MODES = {"eval": False, "train": True}


def save(layer: Layer, path: PathArgument, input_spec: Specs | None = None) -> None:
    """Write the layer, in both modes, to `path` + ".trainref". What no output needs is left out.

    `input_spec` has a static.InputSpec, or an example tensor, for each input. By default it is the one that
    `to_static` was given.
    """
    name, layer = file_name(path, _SUFFIX), inner_layer(layer)
    captures = {mode: export(layer, input_spec, training) for mode, training in _MODES.items()}
    refuse_unused_inputs(*(each.program for each in captures.values()))
    used = dict.fromkeys(tensor for each in captures.values() for tensor in each.program.state.values())
    state = {key: tensor for key, tensor in layer.state_dict().items() if tensor in used}
    paths = {tensor: key for key, tensor in reversed(state.items())}
    # Constants, and tensors that the layer uses but does not list.
    others = {
        f"_unlisted_{number}": tensor
        for number, tensor in enumerate(each for each in used if each not in paths)
    }
    paths |= {tensor: key for key, tensor in others.items()}
    content = {
        "program_version": _VERSION,
        "tensors": state | others,
        "unlisted": list(others),
        "parameters": {
            key: not tensor.stop_gradient for key, tensor in state.items() if isinstance(tensor, Parameter)
        },
        "programs": {
            mode: encode(
                each.program,
                each.results,
                {name: paths[tensor] for name, tensor in each.program.state.items()},
            )
            for mode, each in captures.items()
        },
    }
    serialization.save(content, name)


def load(path: PathArgument) -> TranslatedLayer:
    """Read a layer that `jit.save` wrote, onto the current device. No code in the file is run."""
    name = file_name(path, _SUFFIX)
    content = serialization.load(name)
    try:
        if not isinstance(content, dict) or "program_version" not in content:
            raise DamagedFileError("it holds no program; read it with trainref.load")
        check_version(content["program_version"], _VERSION)
        return _layer_of(content)
    except (DamagedFileError, NewerFormatError) as error:
        raise type(error)(f"cannot load {name}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedFileError(f"cannot load {name}: its program is malformed ({error!r})") from error


def _layer_of(content: dict[str, Any]) -> TranslatedLayer:
    tensors: dict[str, Tensor] = dict(content["tensors"])
    parameters: dict[Tensor, Parameter] = {}  # one for all the keys of a tied weight
    for key, is_trainable in content["parameters"].items():
        if tensors[key] not in parameters:
            parameters[tensors[key]] = Parameter(tensors[key], stop_gradient=not is_trainable)
        tensors[key] = parameters[tensors[key]]
    programs = {training: content["programs"][mode] for mode, training in _MODES.items()}
    modes = {mode: ModeProgram(*decode(data, tensors), data["state"]) for mode, data in programs.items()}
    return TranslatedLayer(tensors, set(content["unlisted"]), modes)


def file_name(path: object, suffix: str) -> str:
    """`path` with the suffix, which it may have already."""
    name = as_file_name(path)
    if is_folder_name(name):
        raise ValueError(f"{name!r} is a folder; expected the file's name, such as {name + 'model'!r}")
    return name if name.lower().endswith(suffix) else name + suffix
