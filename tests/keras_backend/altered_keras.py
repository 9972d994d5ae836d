"""The Keras adapter, with a documented option that changes a verdict."""

import keras

from trainconform.adapters.keras import KerasBackend
from trainconform.adapters.keras.trainer import Trainer


class _TwoCopies(Trainer):
    def backup(self, folder, every):
        return keras.callbacks.BackupAndRestore(
            str(folder), every, double_checkpoint=True, delete_checkpoint=False
        )


class DoubleCheckpoint(KerasBackend):
    def trainer(self):
        return _TwoCopies()
