"""MMEngine as it is installed, without the setting that lets it load its own checkpoints."""

from trainconform.adapters.mmengine import MmengineBackend


class LoadsWeightsOnly(MmengineBackend):
    known_deviations = None

    def start(self):
        pass
