"""Paddle 3.3.1's FetchHandlerMonitor."""

import queue
import time

import numpy as np
import paddle
from cases import hangs, main
from paddle import base

paddle.enable_static()
scope = base.core.Scope()
calls = queue.Queue()


def started(keys, handler=calls.put):
    block = base.framework.Program().current_block()
    fetch = base.executor.FetchHandler({key: block.create_var(name=name) for key, name in keys.items()}, 1)
    fetch.handler = handler
    monitor = base.trainer_factory.FetchHandlerMonitor(scope, fetch)
    monitor.start()
    return monitor


def aliased_keys():
    scope.var("a").get_tensor().set(np.ones(1), paddle.CPUPlace())
    started({"first": "a", "second": "a"})
    return list(calls.get()) == ["second"]


def consistent_step():
    zero = paddle.nn.initializer.Constant(0)
    weights = [
        paddle.create_parameter([1 << 20], "float32", name, default_initializer=zero) for name in "abcd"
    ]
    paddle.optimizer.SGD(1.0).minimize(-paddle.add_n([weight.sum() for weight in weights]))
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program(), scope=scope)
    started({name: name for name in "abcd"})
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        executor.run(scope=scope)
        if not calls.empty() and np.ptp(list(calls.get().values())) > 0:
            return True
    return False


def stops_promptly():
    monitor = started({})
    time.sleep(0.1)
    return hangs(monitor.stop, seconds=0.7)


def handler_error():
    monitor = started({}, handler=lambda values: 1 / 0)
    monitor.fetch_thread.join()
    return hangs(monitor.stop)


def restartable():
    monitor = started({})
    # What stop() does, without its wait for the lock, which can take minutes.
    monitor.running = False
    monitor.fetch_thread.join()
    return hangs(monitor.stop)


main(globals())
