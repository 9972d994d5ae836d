"""torch 2.13.0's export."""

import torch
from cases import main


class Branching(torch.nn.Module):
    def forward(self, x):
        torch.sin(x)
        return x * 2


def has_sine(program):
    return any(node.target == torch.ops.aten.sin.default for node in program.graph.nodes)


def prunes_unused():
    program = torch.export.export(Branching(), (torch.ones(2),))
    return has_sine(program) and not has_sine(program.run_decompositions())


main(globals())
