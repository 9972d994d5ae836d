"""Frameworks whose state dicts are sound, but whose own way of saving a whole model is not."""

from faulty.registry import fails
from plain import PlainState


class SavesWholeModels(PlainState):
    model_formats = ("full", "compact")

    def compact(self, state):
        return state

    def save_model(self, model, folder, model_format):
        state = self.get_state(model)
        self.save(self.compact(state) if model_format == "compact" else state, folder / "model.npz")

    def load_model(self, model, folder, model_format):
        self.set_state(model, self.load(folder / "model.npz"))


@fails("state.round-trip", "the whole model is saved as compact the loaded model's values")
class CompactsToHalf(SavesWholeModels):
    def compact(self, state):
        return {key: value.astype("float16").astype("float32") for key, value in state.items()}


@fails("state.buffers", "the whole model is saved as compact the loaded model's values")
class CompactsAwayStatistics(SavesWholeModels):
    def compact(self, state):
        return {key: value for key, value in state.items() if key not in ("net/mean", "net/variance")}

    def load_model(self, model, folder, model_format):
        self.set_state(model, self.get_state(model) | self.load(folder / "model.npz"))


@fails("state.tied-weights", "share a weight; the whole model is saved as compact")
class CompactsAwayTheSecondName(SavesWholeModels):
    def compact(self, state):
        firsts = {value.tobytes(): key for key, value in reversed(state.items())}
        return {key: state[key] for key in firsts.values()}
