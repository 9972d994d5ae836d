"""Paddle 3.3.1: a captured layer whose first call was under no_grad never gives gradients again.

Every setting is the default. A model of one or two layers hides it, since to_static runs that in eager mode.
Exits with 0 if it shows.
"""

import paddle


def gets_gradient(first_call):
    model = paddle.jit.to_static(paddle.nn.Sequential(*(paddle.nn.Linear(2, 2) for _ in range(5))))
    with first_call():
        model(paddle.ones([1, 2]))
    model(paddle.ones([1, 2])).sum().backward()
    return model[0].weight.grad is not None


usual, after_no_grad = gets_gradient(paddle.enable_grad), gets_gradient(paddle.no_grad)
print("a gradient on the second call:", usual, "and, if the first was under no_grad:", after_no_grad)
assert (usual, after_no_grad) == (True, False)
print("reproduced")
