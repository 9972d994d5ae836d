"""Paddle 3.3.1: a parameter that replaces another in a ParameterList is never trained.

Exits with 0 if that shows.
"""

import paddle

parameters = paddle.nn.ParameterList([paddle.create_parameter([2], "float32") for _ in range(2)])
parameters[1] = paddle.create_parameter([2], "float32")
before = [entry.tolist() for entry in parameters]
(parameters[0] + parameters[1]).sum().backward()
paddle.optimizer.SGD(1.0, parameters=parameters.parameters()).step()

changed = [entry.tolist() != old for entry, old in zip(parameters, before, strict=True)]
print("changed by a step:", changed)
assert changed == [True, False]
print("reproduced")
