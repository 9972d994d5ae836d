"""A backend that, as most frameworks do, saves only on its period."""

from faulty.endings import ForgetsTheLastStep
from plain import PlainBackend


class Backend(PlainBackend):
    def trainer(self):
        return ForgetsTheLastStep()
