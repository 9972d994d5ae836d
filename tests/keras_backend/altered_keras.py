"""The Keras adapter, with a documented option that changes a verdict."""

# Keras is taken from the adapter, which chooses its backend before it is imported.
from trainconform.adapters.keras import KerasBackend, keras
from trainconform.adapters.keras.trainer import Trainer


class _TwoCopies(Trainer):
    def backup(self, folder, every):
        return keras.callbacks.BackupAndRestore(
            str(folder), every, double_checkpoint=True, delete_checkpoint=False
        )


class DoubleCheckpoint(KerasBackend):
    def trainer(self):
        return _TwoCopies()
