"""Paddle 3.3.1's layers and optimizers."""

import warnings

import paddle
from cases import error_of, main


def trained(layers, state=None):
    model = paddle.nn.Sequential(*(paddle.nn.Linear(2, 2) for _ in range(layers)))
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    if state:
        optimizer.set_state_dict(state)
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    return optimizer


def rejected_load_changes_nothing():
    layer = paddle.nn.Linear(2, 2)
    state = {"weight": paddle.full([2, 2], 7.0), "bias": paddle.zeros([2], "float64")}
    return error_of(lambda: layer.set_state_dict(state)) and (layer.weight.numpy() == 7).all()


def optimizer_mismatch_reported():
    # Each guard restarts the name counters, as a new process would.
    with paddle.utils.unique_name.guard():
        state = trained(layers=2).state_dict()
    with paddle.utils.unique_name.guard(), warnings.catch_warnings(record=True) as caught:
        return not error_of(lambda: trained(layers=3, state=state)) and not caught


main(globals())
