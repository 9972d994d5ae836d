"""The shipped adapters, and the lookup of a backend by its name. Nothing here imports a framework."""

from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from trainconform.errors import UsageError, did_you_mean
from trainconform.harness.loading import Target

ENTRY_POINT_GROUP = "trainconform.backends"
_CONSTRAINTS = Path(__file__).with_name("constraints.txt").read_text().splitlines()
TESTED_VERSIONS = dict(line.split("==") for line in _CONSTRAINTS if not line.startswith("#"))
# Each backend's name, which is also its extra's; the framework's module and distribution; a description.
_FRAMEWORKS = (
    ("paddle", "paddle", "paddlepaddle", "PaddlePaddle, with PaddleSpeech's trainer"),
    ("torch", "torch", "torch", "PyTorch, with torchdata's StatefulDataLoader"),
    ("fsdp", "torch", "torch", "PyTorch's FSDP2, with torch.distributed.checkpoint"),
    ("deepspeed", "deepspeed", "deepspeed", "DeepSpeed's ZeRO, on PyTorch"),
    ("transformers", "transformers", "transformers", "Hugging Face's Trainer and BERT tokenizer"),
    ("lightning", "lightning", "lightning", "Lightning's Trainer, on PyTorch"),
    ("ignite", "ignite", "pytorch-ignite", "PyTorch-Ignite"),
    ("accelerate", "accelerate", "accelerate", "Hugging Face's Accelerate, on PyTorch"),
    ("ppe", "pytorch_pfn_extras", "pytorch-pfn-extras", "pytorch-pfn-extras"),
    ("mmengine", "mmengine", "mmengine-lite", "MMEngine, the training library of OpenMMLab"),
    ("datasets", "datasets", "datasets", "Hugging Face's datasets, with torchdata's StatefulDataLoader"),
    ("litdata", "litdata", "litdata", "LitData's streaming loader, on PyTorch"),
    ("keras", "keras", "keras", "Keras, on JAX"),
    ("orbax", "orbax", "orbax-checkpoint", "Orbax and Grain, on JAX"),
)


@dataclass(frozen=True)
class Listing:
    target: Target
    description: str
    framework: str = ""
    """The module that must be installed."""

    @property
    def is_installed(self) -> bool:
        return not self.framework or find_spec(self.framework) is not None


def install_command(extra: str) -> str:
    command = f'pip install ".[{extra}]" in a clone of trainconform'
    # litdata requires torchvision, which it does not use here, and which may replace the user's torch.
    return f"{command}, and then: pip install --no-deps litdata" if extra == "litdata" else command


def _listing(name: str, module: str, distribution: str, description: str) -> Listing:
    tested = TESTED_VERSIONS | {name: TESTED_VERSIONS[distribution]}
    target = Target(f"{__name__}.{name}", f"{name.title()}Backend", install_command(name), tested)
    return Listing(target, description, module)


_SHIPPED = {
    "reference": Listing(
        Target(f"{__name__}.reference", "ReferenceBackend"), "trainref, the reference runtime"
    ),
    **{row[0]: _listing(*row) for row in _FRAMEWORKS},
}


def available_backends() -> dict[str, Listing]:
    """The shipped backends, and then those of entry points, which cannot override a shipped name."""
    backends = dict(_SHIPPED)
    for point in entry_points(group=ENTRY_POINT_GROUP):
        module, _, attribute = point.value.partition(":")
        provider = f"from {point.dist.name}" if point.dist else "from an entry point"
        backends.setdefault(point.name.lower(), Listing(Target(module.strip(), attribute.strip()), provider))
    return backends


def find_target(name: str) -> Target:
    if ":" in name:
        module, _, attribute = name.partition(":")
        if module.endswith(".py") or not all(word.isidentifier() for word in [*module.split("."), attribute]):
            raise UsageError(f"expected module:Class, such as my_package.adapter:MyBackend; found {name!r}")
        shipped = {each.target.module: each.target for each in _SHIPPED.values()}
        return replace(shipped.get(module, Target(module, attribute)), attribute=attribute)
    backends = available_backends()
    if name.lower() not in backends:
        raise UsageError(
            f"unknown backend {name!r}.{did_you_mean(name, backends)} "
            f"The backends are {', '.join(backends)}, or your own as module:Class."
        )
    return backends[name.lower()].target
