"""pytorch-pfn-extras 0.9.0: parameters that are listed in another order on resume get each other's moments.

Exits with 0 if that shows.
"""

import sys

import torch
from pytorch_pfn_extras.training import ExtensionsManager

encoder, decoder = (torch.nn.Parameter(torch.tensor([value])) for value in (1.0, 2.0))
saved = torch.optim.Adam([encoder, decoder])
(encoder - decoder).backward()
saved.step()

resumed = torch.optim.Adam([decoder, encoder])
before, after = (ExtensionsManager({}, each, 1, iters_per_epoch=1) for each in (saved, resumed))
after.load_state_dict(before.state_dict())
own, found = (each.state[encoder]["exp_avg"].item() for each in (saved, resumed))
print(f"the encoder's first moment was {own:.1f}, and is {found:.1f} after the load")
if found != -own:
    sys.exit("it is not the decoder's")
print("reproduced")
