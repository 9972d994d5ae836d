"""Makes the adapter work on Accelerate before 0.28, which has no DataLoaderConfiguration."""

import accelerate

_Accelerator = accelerate.Accelerator


def _without_dataloader_config(dataloader_config=None, **settings):
    return _Accelerator(**settings)


# The adapter imports these names, so they must be patched first. Its loader does not shuffle here.
accelerate.Accelerator = _without_dataloader_config
accelerate.utils.DataLoaderConfiguration = dict
accelerate.data_loader.DataLoaderShard.set_epoch = lambda loader, epoch: None

from trainconform.adapters.accelerate import AccelerateBackend  # noqa: E402, F401
