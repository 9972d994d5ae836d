"""Paddle's FetchHandlerMonitor, on a scope that a static Executor trains in."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import base

from trainconform.backend import Array, Handler, MonitorPart


class Monitor(MonitorPart):
    def __init__(self) -> None:
        paddle.enable_static()
        self._scope = base.core.Scope()

    def set(self, name: str, value: Array) -> None:
        self._scope.var(name).get_tensor().set(value, paddle.CPUPlace())

    def watch(self, variables: Mapping[str, str | None], period: float, handler: Handler) -> Any:
        block = base.framework.Program().current_block()
        declared = {
            key: name and block.create_var(name=name, dtype="float32") for key, name in variables.items()
        }
        fetch_handler = base.executor.FetchHandler(declared, period)
        fetch_handler.handler = handler
        return base.trainer_factory.FetchHandlerMonitor(self._scope, fetch_handler)

    def count(self, first: Mapping[str, Array], keep_going: Callable[[], bool]) -> None:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            parameters = [
                paddle.create_parameter(
                    value.shape, "float32", name, default_initializer=paddle.nn.initializer.Assign(value)
                )
                for name, value in first.items()
            ]
            # The loss falls by 1 for each element, so that SGD at rate 1 counts.
            paddle.optimizer.SGD(1.0).minimize(-paddle.add_n([each.sum() for each in parameters]))
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup, scope=self._scope)
        while keep_going():
            executor.run(main, scope=self._scope)
