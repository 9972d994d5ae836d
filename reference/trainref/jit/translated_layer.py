"""A layer that was loaded from a file, and has programs where its class had Python."""

import copy
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from trainref.jit.pytree import TreeSpec, unflatten
from trainref.jit.static_function import to_static
from trainref.nn import Layer, Parameter
from trainref.static import Program
from trainref.static.replay import check_fits, replay
from trainref.tensor import Tensor, autocast
from trainref.tensor.promotion import as_tensor


class ModeProgram(NamedTuple):
    program: Program
    results: TreeSpec
    # The path of the layer's attribute for each name of the program's state.
    paths: Mapping[str, str]


class TranslatedLayer(Layer):
    """What `jit.load` returns, in eval mode. Its state has the keys of the layer that was saved."""

    def __init__(
        self, tensors: Mapping[str, Tensor], unsaved: set[str], modes: Mapping[bool, ModeProgram]
    ) -> None:
        super().__init__()
        self._modes = dict(modes)
        for path, tensor in tensors.items():
            *above, name = path.split(".")
            holder: Layer = self
            for child in above:
                holder = vars(holder).get(child) or holder.add_sublayer(child, Layer())
            if isinstance(tensor, Parameter):
                holder.add_parameter(name, tensor)
            else:
                holder.register_buffer(name, tensor, persistable=path not in unsaved)
        self.eval()

    def program(self) -> Program:
        """The program of the present mode, on this layer's tensors."""
        program = copy.copy(self._modes[self.training].program)
        program.state = self._state()
        return program

    def _state(self) -> dict[str, Tensor]:
        return {name: attrgetter(path)(self) for name, path in self._modes[self.training].paths.items()}

    @to_static
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        autocast.warn_if_on("a loaded layer")
        program = self._modes[self.training].program
        given = dict(zip(program.feed_names, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or set(given) != set(program.feed_names):
            raise TypeError(f"the loaded layer takes the tensors {program.feed_names}, each once")
        feeds = {name: as_tensor(value) for name, value in given.items()}
        for name, tensor in feeds.items():
            check_fits(program.variables[name], tensor)
        return unflatten(self._modes[self.training].results, iter(replay(program, self._state() | feeds)))
