"""What every adapter for a framework on PyTorch needs. Importing this package imports torch.

Nothing here seeds, saves or restores anything, since that is what the suite grades.
"""

from contextlib import suppress

from trainconform.pytorch.job import Job
from trainconform.pytorch.model import build_model, named_tensors, read_weights
from trainconform.pytorch.tensors import to_array, to_tensor

# torch imports this private module for the first optimizer, which takes seconds.
# Importing it here does that once, before the children are forked.
with suppress(ImportError):
    import torch._dynamo  # noqa: F401

__all__ = ["Job", "build_model", "named_tensors", "read_weights", "to_array", "to_tensor"]
