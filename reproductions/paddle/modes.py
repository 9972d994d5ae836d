"""Paddle 3.3.1's to_static."""

import paddle
from cases import main


def learns(first_call):
    layer = paddle.jit.to_static(paddle.nn.Sequential(paddle.nn.Linear(2, 2)), full_graph=True)
    with first_call():
        layer(paddle.ones([1, 2]))
    layer(paddle.ones([1, 2])).sum().backward()
    return layer[0].weight.grad is not None


def no_grad():
    return learns(paddle.enable_grad) and not learns(paddle.no_grad)


main(globals())
