"""torch 2.13.0: export keeps an operation that no output needs, until run_decompositions().

Exits with 0 if that shows.
"""

import torch


class Model(torch.nn.Module):
    def forward(self, x):
        torch.sin(x)
        return x * 2


def has_sine(program):
    return any(node.target == torch.ops.aten.sin.default for node in program.graph.nodes)


program = torch.export.export(Model(), (torch.ones(2),))
print(program.graph)
assert has_sine(program)
assert not has_sine(program.run_decompositions())
print("reproduced")
