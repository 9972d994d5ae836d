"""The shipped adapters, and how a backend's name leads to its class. Nothing here imports a framework."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import find_spec

from trainconform.errors import UsageError, did_you_mean
from trainconform.harness.loading import Target

ENTRY_POINT_GROUP = "trainconform.backends"
INSTALL_PADDLESPEECH = "pip install jsonlines six timer && pip install --no-deps paddlespeech==1.5.0"


@dataclass(frozen=True)
class Listing:
    target: Target
    description: str
    framework: str = ""
    """The module that must be installed."""

    @property
    def is_installed(self) -> bool:
        return not self.framework or find_spec(self.framework) is not None


_SHIPPED = {
    "reference": Listing(
        Target("trainconform.adapters.reference", "ReferenceBackend"), "trainref, the reference runtime"
    ),
    "paddle": Listing(
        Target("trainconform.adapters.paddle", "PaddleBackend", "pip install paddlepaddle==3.3.1 setuptools"),
        "PaddlePaddle, with PaddleSpeech's trainer",
        framework="paddle",
    ),
    "torch": Listing(
        Target("trainconform.adapters.torch", "TorchBackend", "pip install torch==2.13.0 torchdata==0.11.0"),
        "PyTorch, with torchdata's StatefulDataLoader",
        framework="torch",
    ),
}


def available_backends() -> dict[str, Listing]:
    """Shipped names first. An entry point cannot take one of them over."""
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
        return Target(module, attribute)
    backends = available_backends()
    if name.lower() not in backends:
        raise UsageError(
            f"unknown backend {name!r}.{did_you_mean(name, backends)} "
            f"The backends are {', '.join(backends)}, or your own as module:Class."
        )
    return backends[name.lower()].target
