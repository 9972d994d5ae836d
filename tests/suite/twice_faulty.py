"""Backends that fail one clause in more than one way."""

import os

import numpy as np

from plain import PlainState, PlainTrainer
from plain.loader import PlainLoader
from unusual import having


class _OneTooMany(PlainTrainer):
    def doomed(self, snapshots):
        return snapshots[: -(self.plan.keep + 1)]


class _LosesTwoDtypes(PlainState):
    def load(self, path):
        state = super().load(path)
        return {name: self.mangled(value) for name, value in state.items()}

    def mangled(self, value):
        return value.astype(np.float32) if value.dtype in (np.int64, np.float64) else value


class _DiesOfOneDtype(_LosesTwoDtypes):
    def mangled(self, value):
        return os._exit(3) if value.dtype == np.int64 else super().mangled(value)


class _BreaksAfterOneDtype(_LosesTwoDtypes):
    def mangled(self, value):
        return self.typo if value.dtype == np.float64 else super().mangled(value)


class _ForgetsItsPlace(PlainLoader):
    def set_state(self, native, state):
        pass


OneTooMany = having("trainer", _OneTooMany)
LosesTwoDtypes = having("state", _LosesTwoDtypes)
DiesOfOneDtype = having("state", _DiesOfOneDtype)
BreaksAfterOneDtype = having("state", _BreaksAfterOneDtype)
ForgetsItsPlace = having("loader", _ForgetsItsPlace)
