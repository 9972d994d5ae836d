"""Paddle 3.3.1: a captured layer whose first call was under no_grad never gives gradients again.

Exits with 0 if that shows.
"""

import paddle


def gets_gradient(first_call):
    layer = paddle.jit.to_static(paddle.nn.Sequential(paddle.nn.Linear(2, 2)), full_graph=True)
    with first_call():
        layer(paddle.ones([1, 2]))
    layer(paddle.ones([1, 2])).sum().backward()
    return layer[0].weight.grad is not None


usual, after_no_grad = gets_gradient(paddle.enable_grad), gets_gradient(paddle.no_grad)
print("a gradient on the second call:", usual, "and, if the first was under no_grad:", after_no_grad)
assert (usual, after_no_grad) == (True, False)
print("reproduced")
