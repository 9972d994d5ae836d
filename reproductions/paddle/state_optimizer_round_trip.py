"""Paddle 3.3.1: an optimizer's state does not load into that of an equal model in the same process.

Exits with 0 if that shows.
"""

import sys

import paddle


def state_after_a_step(state=None):
    model = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    if state:
        optimizer.set_state_dict(state)
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


saved = state_after_a_step()
try:
    state_after_a_step(saved)
except AssertionError as error:
    print(f"the second model raised {error!r}")
else:
    sys.exit("the second model took its step")
print("reproduced")
