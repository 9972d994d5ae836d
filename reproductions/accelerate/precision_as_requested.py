"""With mixed_precision="fp16" on a CPU, layers compute in float32, and there is no warning.

Needs accelerate 1.16.0 and torch. Exits with 0 if that shows.
"""

import logging
import sys
import warnings

import torch
from accelerate import Accelerator

logged, dtypes = [], []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: logged.append(record.getMessage())
logging.getLogger("accelerate").addHandler(handler)

with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    accelerator = Accelerator(cpu=True, mixed_precision="fp16")
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    model[0].register_forward_hook(lambda layer, inputs, output: dtypes.append(output.dtype))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    with accelerator.autocast():
        loss = model(torch.ones(2)).square().sum()
    accelerator.backward(loss)
    optimizer.step()

said = [*logged, *(str(each.message) for each in warned)]
about_it = [text for text in said if "16" in text or "precision" in text.lower()]
print(f"mixed_precision reads {accelerator.mixed_precision!r}; the layer gives {dtypes}; warnings: {said}")
shown = dtypes == [torch.float32] and not about_it
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
