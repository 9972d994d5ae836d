"""Save and load states: atomic, checksummed, readable by Paddle and safetensors, and running no code."""

from trainref.serialization.errors import DamagedFileError, NewerFormatError
from trainref.serialization.files import load, save
from trainref.serialization.frozen import frozen_copy as frozen_copy  # for the trainer; not public

__all__ = ["DamagedFileError", "NewerFormatError", "load", "save"]
