"""Ignite 0.5.5: parameters that are listed in another order on resume get each other's moments.

Exits with 0 if that shows.
"""

import sys

import torch
from ignite.handlers import Checkpoint

encoder, decoder = (torch.nn.Parameter(torch.tensor([value])) for value in (1.0, 2.0))
saved = torch.optim.Adam([encoder, decoder])
(encoder - decoder).backward()
saved.step()

resumed = torch.optim.Adam([decoder, encoder])
Checkpoint.load_objects({"optimizer": resumed}, {"optimizer": saved.state_dict()})
own, found = (each.state[encoder]["exp_avg"].item() for each in (saved, resumed))
print(f"the encoder's first moment was {own:.1f}, and is {found:.1f} after the load")
if found != -own:
    sys.exit("it is not the decoder's")
print("reproduced")
