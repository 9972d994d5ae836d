"""The adapter for Orbax, with plain JAX and optax as the training step and Grain as the loader.

Nothing here may make a JAX array at import: that starts the backend's threads, which a fork would lose.
"""

from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from trainconform.adapters import jax_cache
from trainconform.adapters.orbax.files import Files
from trainconform.adapters.orbax.loader import Loader
from trainconform.adapters.orbax.trainer import Trainer
from trainconform.backend import Backend

_GRADED = {name: metadata.version(name) for name in ("grain", "jax", "tensorstore")}


class OrbaxBackend(Backend):
    name = "orbax"
    version = metadata.version("orbax-checkpoint")
    packages = _GRADED
    options: Sequence[str] = (
        "CheckpointManager has enable_async_checkpointing=False, unless the clause is on background saves.",
        "Its policies are FixedIntervalPolicy and LatestN, with BestN where the best snapshot is kept.",
        "Grain has ReadOptions(num_threads=0), as its docs advise for data in memory.",
        jax_cache.OPTION,
    )
    glue = (
        "The loop and its stop rule are the user's. It restores latest_step(), if there is one.",
        "The folder's path is made absolute. Orbax refuses a relative one, and says so.",
        "A snapshot is given the weights, optax's state, dropout's key and Grain's iterator.",
        "In the trainer, a sample's draws come from Grain's random_map, whose generator seeds the dataset's.",
        "Grain gives one stream for all epochs. The adapter ends an epoch by the batch's index.",
    )
    known_deviations = Path(__file__).with_name("known.toml")

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        self._cache = jax_cache.share_compiled_code()

    def trainer(self) -> Trainer:
        return Trainer()

    def loader(self) -> Loader:
        return Loader()

    def state(self) -> Files:
        return Files()
