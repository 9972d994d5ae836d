"""The adapter for Keras, on JAX.

Do not create a JAX array at import: that starts JAX's threads, which a forked child would lose.
"""

import os
from collections.abc import Sequence
from pathlib import Path

# Keras reads this once, at its import.
os.environ["KERAS_BACKEND"] = "jax"

import keras

from trainconform.adapters import jax_cache
from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.keras.state import State
from trainconform.adapters.keras.trainer import Setup, Trainer
from trainconform.backend import Backend, Glue, NotRun, Option


class KerasBackend(Backend):
    name = "keras"
    version = str(keras.__version__)
    packages = installed_versions("jax")
    options: Sequence[str] = (
        "BackupAndRestore has save_freq in batches, and delete_checkpoint=False so that a job can go on.",
        "The best snapshot is kept by ModelCheckpoint(save_best_only=True, save_weights_only=True).",
        'With EarlyStopping, a save after each epoch is save_freq="epoch". The average is use_ema\'s.',
        "Mixed precision is the global policy, and the loss scale is LossScaleOptimizer's.",
        "The log is CSVLogger's, which has a row for each epoch.",
        jax_cache.OPTION,
    )
    glue = (
        Glue(
            "Keras's limit is in epochs. For a limit in steps, the adapter's callback ends the run.",
            touches=("resume",),
            does=("trainer.stops-at-limit",),
        ),
        Glue(
            "A PyDataset groups the samples into batches, which fit() shuffles.",
            touches=("resume.*-order", "resume.exact*"),
        ),
        Glue(
            "The state dict is the model's part of get_state_tree(), flattened to the variables' paths.",
            touches=("state",),
        ),
    )
    documented_options = (
        Option(
            "double_checkpoint=True",
            f"{__name__}:DoubleCheckpoint",
            (
                "crash.kill-during-save",
                "crash.never-zero-snapshots",
                "crash.write-error-keeps-previous",
                "crash.truncated-newest",
            ),
        ),
        Option("CSVLogger(append=True)", f"{__name__}:AppendsToLog", ("resume.log-history",)),
        Option("TerminateOnNaN(raise_error=True)", f"{__name__}:StopsOnNan", ("snapshot.keeps-last-good",)),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
    known_deviations = Path(__file__).with_name("known.toml")
    setup = Setup()

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        if keras.config.backend() != "jax":
            raise NotRun(f"Keras was already imported on {keras.config.backend()}; set KERAS_BACKEND=jax")
        self._cache = jax_cache.share_compiled_code()

    def trainer(self) -> Trainer:
        return Trainer(self.setup)

    def state(self) -> State:
        return State()


class DoubleCheckpoint(WithOption, KerasBackend):
    setup = Setup(double_checkpoint=True)


class AppendsToLog(WithOption, KerasBackend):
    setup = Setup(append_to_log=True)


class StopsOnNan(WithOption, KerasBackend):
    setup = Setup(terminate_on_nan=True)
