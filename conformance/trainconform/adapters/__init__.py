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
    "transformers": Listing(
        Target(
            "trainconform.adapters.transformers",
            "TransformersBackend",
            "pip install torch==2.13.0 transformers==5.27.1 accelerate==1.16.0",
        ),
        "Hugging Face's transformers: its Trainer and its BERT tokenizer",
        framework="transformers",
    ),
    "lightning": Listing(
        Target(
            "trainconform.adapters.lightning",
            "LightningBackend",
            "pip install torch==2.13.0 lightning==2.6.6",
        ),
        "Lightning's Trainer, on PyTorch",
        framework="lightning",
    ),
    "ignite": Listing(
        Target(
            "trainconform.adapters.ignite", "IgniteBackend", "pip install torch==2.13.0 pytorch-ignite==0.5.5"
        ),
        "PyTorch-Ignite",
        framework="ignite",
    ),
    "accelerate": Listing(
        Target(
            "trainconform.adapters.accelerate",
            "AccelerateBackend",
            "pip install torch==2.13.0 accelerate==1.16.0",
        ),
        "Hugging Face's Accelerate, on PyTorch",
        framework="accelerate",
    ),
    "ppe": Listing(
        Target(
            "trainconform.adapters.ppe", "PpeBackend", "pip install torch==2.13.0 pytorch-pfn-extras==0.9.0"
        ),
        "pytorch-pfn-extras",
        framework="pytorch_pfn_extras",
    ),
    "keras": Listing(
        Target("trainconform.adapters.keras", "KerasBackend", "pip install keras==3.16.0 jax==0.10.2"),
        "Keras, on JAX",
        framework="keras",
    ),
    "orbax": Listing(
        Target(
            "trainconform.adapters.orbax",
            "OrbaxBackend",
            "pip install orbax-checkpoint==0.12.13 grain==0.2.19 jax==0.10.2 optax",
        ),
        "Orbax and Grain, on JAX",
        framework="orbax",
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
