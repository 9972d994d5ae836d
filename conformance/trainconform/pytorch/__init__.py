"""What every adapter for a framework on PyTorch needs. Importing this package imports torch.

Nothing here seeds, saves or restores anything, since that is what the suite grades.
"""

from contextlib import suppress

from trainconform.pytorch.job import Job
from trainconform.pytorch.model import build_model, named_tensors, read_weights
from trainconform.pytorch.tensors import to_array, to_tensor

# torch imports these for the first optimizer, which takes seconds, and for the first step and save.
# Importing them here does that once, before the children are forked.
with suppress(ImportError):
    import torch._dynamo
    import torch.utils.serialization.config
    import torch.profiler._cupti_monitor  # noqa: F401  # isort: skip  # the newest comes last

__all__ = ["Job", "build_model", "named_tensors", "read_weights", "to_array", "to_tensor"]
