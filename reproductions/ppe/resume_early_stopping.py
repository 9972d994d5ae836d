"""pytorch-pfn-extras 0.9.0: a restart forgets EarlyStoppingTrigger's count. Exits with 0 if it does."""

import tempfile

import pytorch_pfn_extras as ppe
import torch
from pytorch_pfn_extras.training import ExtensionsManager, extensions, triggers


def last_epoch(folder, killed_after=None):
    """An epoch is one step. The loss is lowest in the second."""
    stop = triggers.EarlyStoppingTrigger(monitor="loss", patience=3)
    manager = ExtensionsManager(
        torch.nn.Linear(1, 1), {}, 0, iters_per_epoch=1, out_dir=folder, stop_trigger=stop
    )
    manager.extend(extensions.snapshot(autoload=True))
    while not manager.stop_trigger and manager.epoch != killed_after:
        with manager.run_iteration():
            ppe.reporting.report({"loss": abs(manager.epoch + 1 - 2)})
    return manager.epoch


with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
    straight, _, restarted = last_epoch(one), last_epoch(other, killed_after=4), last_epoch(other)
print(f"it stops after epoch {straight}, but after {restarted} with a restart at 4")
assert straight == 5 < restarted
print("reproduced")
