"""Accelerate 1.16.0: parameters that are listed in another order on resume get each other's moments.

Exits with 0 if that shows.
"""

import sys
import tempfile

import torch
from accelerate import Accelerator

encoder, decoder = (torch.nn.Parameter(torch.tensor([value])) for value in (1.0, 2.0))
saved = torch.optim.Adam([encoder, decoder])
(encoder - decoder).backward()
saved.step()

resumed = torch.optim.Adam([decoder, encoder])
with tempfile.TemporaryDirectory() as folder:
    before, after = Accelerator(cpu=True), Accelerator(cpu=True)
    before.prepare(saved)
    before.save_state(folder)
    after.prepare(resumed)
    after.load_state(folder)
own, found = (each.state[encoder]["exp_avg"].item() for each in (saved, resumed))
print(f"the encoder's first moment was {own:.1f}, and is {found:.1f} after the load")
if found != -own:
    sys.exit("it is not the decoder's")
print("reproduced")
