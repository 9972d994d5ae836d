"""Paddle 3.3.1: two models that are built in another order on resume get each other's moments.

Exits with 0 if that shows.
"""

import sys

import paddle


def step(order, state=None):
    """Returns the optimizer's state, and how far the encoder's bias moved."""
    with paddle.utils.unique_name.guard():  # the name counters restart, as in a new process
        models = {name: paddle.nn.Linear(1, 1) for name in order}
        optimizer = paddle.optimizer.Adam(parameters=[model.bias for model in models.values()])
        if state:
            optimizer.set_state_dict({key: value.clone() for key, value in state.items()})
        (models["encoder"].bias - models["decoder"].bias).backward()
        optimizer.step()
        return optimizer.state_dict(), models["encoder"].bias.item()


saved, _ = step(["encoder", "decoder"])
_, same = step(["encoder", "decoder"], saved)
_, other = step(["decoder", "encoder"], saved)
print(f"the encoder's next step is {same:.5f} in the same order, and {other:.5f} in the other")
if same == other:
    sys.exit("it has its own moments")
print("reproduced")
