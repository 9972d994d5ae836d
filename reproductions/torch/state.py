"""torch 2.13.0's modules."""

import torch
from cases import error_of, main


def rejected_load_changes_nothing():
    layer = torch.nn.Linear(2, 2)
    state = {"weight": torch.full([2, 2], 7.0), "bias": torch.zeros(3)}
    return error_of(lambda: layer.load_state_dict(state)) and (layer.weight == 7).all()


def crosses_modes():
    eager, in_place = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    in_place.compile(backend="aot_eager")
    eager.load_state_dict(in_place.state_dict())
    wrapped = torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")
    return "_orig_mod.weight" in str(error_of(lambda: eager.load_state_dict(wrapped.state_dict())))


main(globals())
