"""torch 2.13.0's modules."""

import torch
from cases import error_of, main


def rejected_load_changes_nothing():
    layer = torch.nn.Linear(2, 2)
    state = {"weight": torch.full([2, 2], 7.0), "bias": torch.zeros(3)}
    return error_of(lambda: layer.load_state_dict(state)) and (layer.weight == 7).all()


main(globals())
