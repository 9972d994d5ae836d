"""What the shipped backends that stand for an `Option` have in common."""

from trainconform.backend import Backend


class WithOption(Backend):
    """Goes before the default backend among a class's bases.

    The class can then be run whole, as module:Class, to see what its option costs. Its report names the
    option, and the default's known deviations do not apply to it.
    """

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        target = f"{type(self).__module__}:{type(self).__name__}"
        chosen = [option.name for option in self.documented_options if option.backend == target]
        self.options = (*self.options, *chosen)
        self.documented_options, self.known_deviations = (), None
