"""The adapter for Orbax, with plain JAX and optax as the training step and Grain as the loader.

Do not create a JAX array at import: that starts JAX's threads, which a forked child would lose.
"""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from trainconform.adapters import jax_cache
from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.orbax.files import Files
from trainconform.adapters.orbax.loader import Loader
from trainconform.adapters.orbax.trainer import Trainer
from trainconform.backend import Backend, Glue, Option

_RESTORED = (
    *("resume.learning-rate", "resume.optimizer", "resume.weight-average"),
    *("resume.*-order", "resume.exact-mid-epoch"),
)


class OrbaxBackend(Backend):
    name = "orbax"
    version = metadata.version("orbax-checkpoint")
    packages = installed_versions("grain", "jax", "tensorstore")
    options: Sequence[str] = (
        "CheckpointManager has enable_async_checkpointing=False where a plan saves in the foreground.",
        "Its policies are FixedIntervalPolicy and LatestN, with BestN where the best snapshot is kept.",
        "The average is optax.ema, which is given the weights after each update.",
        "In the trainer, Grain has ReadOptions(num_threads=0), as its docs advise for data in memory.",
        "A sharded stream is InterleaveIterDataset, with WindowShuffleIterDataset as its buffer.",
        jax_cache.OPTION,
    )
    glue = (
        Glue(
            "The adapter has the training loop. It numbers the steps, and restores latest_step().",
            touches=("snapshot", "crash", "resume.same-snapshots", *_RESTORED),
        ),
        Glue(
            "The folder's path is made absolute. Orbax refuses a relative one, and says so.",
            touches=("snapshot.keeps-newest", "snapshot.keeps-best"),
        ),
        Glue(
            "The adapter chooses what a snapshot holds: the weights, optax's state, dropout's key and "
            "Grain's iterator. Neither Orbax nor Grain saves RNG state by itself.",
            touches=_RESTORED,
            does=("resume.random-state", "resume.exact"),
        ),
        Glue(
            "Grain gives one stream for all epochs. The adapter ends an epoch by the batch's index.",
            touches=("loader", "resume.loader-state", "resume.other-worker-count"),
        ),
        Glue(
            "For a sharded stream the adapter builds each epoch's pipeline, with the epoch in its seed. "
            "After the loop it saves no iterator.",
            touches=("resume.*stream*", "resume.other-worker-count"),
        ),
    )
    documented_options = (
        Option(
            "CheckpointManagerOptions(best_fn=...)",
            f"{__name__}:WithBestFn",
            ("snapshot.keeps-best", "resume.same-snapshots"),
        ),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        self._cache = jax_cache.share_compiled_code()

    def warm_up(self) -> None:
        jax_cache.look_for_plugins()

    def trainer(self) -> Trainer:
        return Trainer()

    def loader(self) -> Loader:
        return Loader()

    def state(self) -> Files:
        return Files()


class WithBestFn(WithOption, OrbaxBackend):
    def trainer(self) -> Trainer:
        return Trainer(best_fn=True)
