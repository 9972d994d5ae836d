"""trainref's FetchHandlerMonitor, on a scope that a Trainer publishes to."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

import trainref
from trainconform.adapters.reference.device import on_device
from trainconform.backend import Array, Handler, MonitorPart
from trainref import nn, training
from trainref.optimizer import SGD
from trainref.static import FetchHandler, FetchHandlerMonitor, Scope


class Counters(nn.Layer):
    """Its loss falls by 1 for each element, so that SGD at rate 1 counts."""

    def __init__(self, first: Mapping[str, Array]) -> None:
        super().__init__()
        for name, value in first.items():
            self.add_parameter(name, on_device(nn.Parameter(value)))

    def forward(self, *batch: Any) -> trainref.Tensor:
        return -trainref.stack([parameter.sum() for parameter in self.parameters()]).sum()


class Monitor(MonitorPart):
    def __init__(self) -> None:
        self._scope = Scope()

    def set(self, name: str, value: Array) -> None:
        self._scope.var(name).get_tensor().set(value, on_device(trainref.to_tensor(value)).place)

    def watch(
        self, variables: Mapping[str, str | None], period: float, handler: Handler
    ) -> FetchHandlerMonitor:
        class Forwarding(FetchHandler):
            def handler(self, res_dict: Any) -> None:
                handler(res_dict)

        return FetchHandlerMonitor(self._scope, Forwarding(dict(variables), period))

    def count(self, first: Mapping[str, Array], keep_going: Callable[[], bool]) -> None:
        model = Counters(first)
        updater = training.StandardUpdater(model, SGD(1.0, parameters=model.parameters()), count())
        training.Trainer(
            updater, lambda _: not keep_going(), extensions=[training.Publisher(self._scope)]
        ).run()
