"""An updater's mixed precision: the casts around `update_core`, the loss scaler and its saved state."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from trainref.amp import GradScaler, auto_cast
from trainref.arguments import check_type
from trainref.device import DTypeLike
from trainref.device.dtypes import float16
from trainref.distributed.environment import current_group
from trainref.training.reporter import report

logger = logging.getLogger(__name__)


class MixedPrecision:
    """float16 gets a scaler if it is given none. `scaler` is None if there is none, or it is disabled."""

    def __init__(self, amp: DTypeLike | auto_cast | None, scaler: GradScaler | None) -> None:
        check_type("scaler", scaler, GradScaler | None, "an amp.GradScaler")
        casts = amp if amp is None or isinstance(amp, auto_cast) else auto_cast(dtype=amp)
        policy = None if casts is None else casts._policy
        if scaler is None and policy is not None and policy.dtype == float16:
            scaler = GradScaler()
        self.casts: AbstractContextManager[None] = casts or nullcontext()
        self.scaler = scaler if scaler is not None and scaler.is_enable() else None
        self.is_off = casts is None and self.scaler is None

    def scaling(self) -> AbstractContextManager[None]:
        """The context of one iteration."""
        return nullcontext() if self.scaler is None else _scaling(self.scaler)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scaler is None else {"loss_scaler": self.scaler._snapshot_state()}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.scaler is not None and "loss_scaler" in state:
            self.scaler._resumed_state(state["loss_scaler"])

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Saved gradients are unscaled, so a run may gain or lose its scaler."""
        saved, is_first_rank = state.get("loss_scaler"), current_group().rank == 0
        if self.scaler is not None and saved is not None:
            self.scaler.load_state_dict(self.scaler._resumed_state(saved))
        elif self.scaler is not None and is_first_rank:
            logger.warning("The snapshot has no loss scale, so it starts at %g", self.scaler.get_scale())
        elif saved is not None and is_first_rank:
            logger.warning("The snapshot has a loss scale, but this run's updater does not scale the loss")


@contextmanager
def _scaling(scaler: GradScaler) -> Iterator[None]:
    with scaler._in_charge():
        yield
    if scaler._found_inf is not None:  # some optimizer was due to step
        report("loss_scale", scaler.get_scale())
        report("overflow", int(scaler._found_inf))
        scaler._end_step()
