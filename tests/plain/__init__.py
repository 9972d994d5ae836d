"""A correct backend that shares no code with the reference, and none of Paddle's conventions.

It shows that the core and strict clauses ask for behaviour, not for one design. Each decision is a small
method, so that a faulty backend can get exactly one of them wrong.
"""

from plain.graph import PlainGraph
from plain.loader import PlainLoader
from plain.monitor import PlainMonitor
from plain.parallel import PlainParallel
from plain.state import PlainState
from plain.tensor import PlainTensor
from plain.text import PlainText
from plain.trainer import PlainTrainer
from trainconform.backend import Backend


class PlainBackend(Backend):
    name = "plain"
    version = "1.2.0"

    def state(self):
        return PlainState()

    def trainer(self):
        return PlainTrainer()

    def loader(self):
        return PlainLoader()

    def monitor(self):
        return PlainMonitor()

    def tensor(self):
        return PlainTensor()

    def parallel(self):
        return PlainParallel()

    def graph(self):
        return PlainGraph()

    def text(self):
        return PlainText()
