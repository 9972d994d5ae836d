"""Deliberately faulty backends. Each gets one thing wrong, and says which clause must catch it, and how.

`faulty:KeepsOldest` names one on the command line.
"""

from faulty import crashes, loaders, monitors, paddle_conventions, resumes, states, tensors, trainers  # noqa: F401
from faulty.registry import FAULTS


def __getattr__(name):
    if name not in FAULTS:
        raise AttributeError(name)
    return FAULTS[name].backend
