"""With fp16=True on a CPU, the Trainer computes in float32 and gives no warning that a float32 run lacks.

Needs transformers 5.27.1, accelerate 1.16.0 and torch. Exits with 0 if that shows.
"""

import logging
import sys
import tempfile
import warnings

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

logged = []
handler = logging.Handler(logging.WARNING)
handler.emit = lambda record: logged.append(record.getMessage())
for name in ("transformers", "accelerate"):
    logging.getLogger(name).addHandler(handler)


def train(**precision):
    """The types of the layer's outputs, and all that was said."""
    dtypes = set()

    class Model(torch.nn.Linear):
        def forward(self, x):
            outputs = super().forward(x)
            dtypes.add(outputs.dtype)
            return {"loss": outputs.float().square().mean()}

    logged.clear()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        arguments = TrainingArguments(
            folder, max_steps=2, use_cpu=True, report_to="none", disable_tqdm=True, **precision
        )
        trainer = Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 16)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return dtypes, {*logged, *(str(each.message) for each in warned)}


# This one is first, so that it would get a warning that is given only once.
dtypes, said = train(fp16=True)
said -= train()[1]
print(f"with fp16=True the layer gives {dtypes}, and the new warnings are {sorted(said)}")
shown = dtypes == {torch.float32} and not said and train(bf16=True)[0] == {torch.bfloat16}
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
