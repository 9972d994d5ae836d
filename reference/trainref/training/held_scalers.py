"""The loss scalers that a script's own code holds, as attributes, in closures or in globals."""

import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from trainref.amp.grad_scaler import GradScaler, live_scalers
from trainref.generators.search import find_instances
from trainref.tensor.core import tick


class HeldScalers:
    """They are named by their paths from `roots` at the start of the run, when a resume has to load them."""

    def __init__(self, roots: Mapping[str, object], skips: Callable[[object], bool]) -> None:
        is_any = any(not skips(scaler) for scaler in list(live_scalers))
        found = find_instances(GradScaler, roots, skips) if is_any else {}
        self.at_start = {path: scaler for path, scaler in found.items() if scaler.is_enable()}
        self._thread, self._start = threading.get_ident(), tick()
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        """Call this after the updater's and the extensions' own, which may save a scaler too."""
        state = {path: scaler._snapshot_state() for path, scaler in self.at_start.items()}
        updates = filter(None, (scaler._unsaved_update for scaler in list(live_scalers)))
        if not self._has_warned and any(by == self._thread and at > self._start for by, at in updates):
            self._has_warned = True
            warnings.warn(
                "this run uses a GradScaler that snapshots cannot reach, so a resume would lose its scale. "
                "Create it before run() and pass it as StandardUpdater(..., scaler=scaler).",
                stacklevel=2,
            )
        return state

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        for path in self.at_start.keys() & state:
            scaler = self.at_start[path]
            scaler.load_state_dict(scaler._resumed_state(state[path]))
