"""The adapter for PyTorch, with torchdata's loader for saved state."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.torch.device import start_gpu
from trainconform.adapters.torch.graph import Graph
from trainconform.adapters.torch.loader import Loader
from trainconform.adapters.torch.parallel import CLIPPING, Parallel
from trainconform.adapters.torch.state import State, StateCompiledInPlace, StateKeyedByName, Tensors
from trainconform.adapters.torch.trainer import Trainer
from trainconform.backend import Backend, Glue, Option, Unsupported

# torch imports these private modules for the first graph, which takes seconds.
# Importing them here does that once, before the children are forked.
with suppress(ImportError):
    import torch._functorch._aot_autograd.graph_compile
    import torch._inductor.pattern_matcher

_ON_CUDA = ("Loaders have pin_memory=True.", "Ranks use NCCL if each has a GPU, and else share one on gloo.")


class TorchBackend(Backend):
    name = "torch"
    version = str(torch.__version__)
    packages = installed_versions("torchdata")
    devices = ("cpu", "cuda")
    options: Sequence[str] = (
        "resume.* grade torchdata's StatefulDataLoader; loader.* grade torch's own DataLoader.",
        "Ranks and torchrun meet through file stores, and listen on loopback alone.",
        "DistributedDataParallel has find_unused_parameters where a layer may go unused.",
        'Graph mode is torch.compile(backend="aot_eager", fullgraph=True): no fallback, and no Inductor.',
    )
    glue = (
        Glue(
            "DistributedSampler.set_epoch is called before each epoch, as its docs ask.",
            touches=("loader.ranks-partition",),
        ),
        Glue(
            "The adapter has the loop of PyTorch's AMP recipe: autocast, then scale, step and update.",
            touches=("precision.as-requested", "*.overflow-skips-step"),
        ),
        Glue(CLIPPING, touches=("parallel.equals-one-process", "parallel.sharded-equals-replicated")),
        Glue(
            "The adapter names what torch.distributed.checkpoint saves: the two dicts of get_state_dict.",
            touches=("parallel.sharded-round-trip", "parallel.reshard"),
        ),
    )
    documented_options = (
        Option("model.compile()", f"{__name__}:CompiledInPlace", ("state.crosses-modes",)),
        Option(
            "get_optimizer_state_dict on a ModuleDict",
            f"{__name__}:KeyedByName",
            ("state.moments-follow-parameters",),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        if device == "cuda":
            self.options = (*self.options, *_ON_CUDA)

    def start(self) -> None:
        if self.device == "cuda":
            start_gpu()

    def trainer(self) -> Trainer:
        if self.device != "cpu":
            raise Unsupported("the adapter's training loop runs only on the CPU", lacking_in="adapter")
        return Trainer()

    def state(self) -> State:
        return State(self.device)

    def loader(self) -> Loader:
        return Loader(self.device)

    def tensor(self) -> Tensors:
        return Tensors(self.device)

    def graph(self) -> Graph:
        return Graph(self.device)

    def parallel(self) -> Parallel:
        return Parallel(self.device)


class CompiledInPlace(WithOption, TorchBackend):
    def state(self) -> State:
        return StateCompiledInPlace(self.device)


class KeyedByName(WithOption, TorchBackend):
    def state(self) -> State:
        return StateKeyedByName(self.device)
