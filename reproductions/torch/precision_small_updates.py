"""torch 2.13.0: Adam's updates are lost where they are below a half-precision weight's resolution.

Exits with 0 if that shows.
"""

import sys

import torch


def after_100_steps(dtype):
    weight = torch.nn.Parameter(torch.tensor([1.5], dtype=dtype))
    optimizer = torch.optim.Adam([weight], 2e-4)
    for _ in range(100):
        weight.backward()
        optimizer.step()
        optimizer.zero_grad()
    return weight.item()


full, *halves = map(after_100_steps, (torch.float32, torch.float16, torch.bfloat16))
print(f"from 1.5, float32 reaches {full:.3f}, and float16 and bfloat16 reach {halves}")
if full > 1.49 or halves != [1.5, 1.5]:
    sys.exit("no update was lost")
print("reproduced")
