"""The Orbax adapter, changed in a way that shows what its verdicts rest on."""

import grain

from trainconform.adapters.orbax import OrbaxBackend


class RestoresNoIterator(OrbaxBackend):
    def start(self):
        grain.checkpoint.CheckpointHandler.restore = lambda *_, **__: None
