"""Loss scaling: small gradients survive float16, and a step whose gradients overflow is skipped.

A script calls `scale`, `step` and `update` itself. Or an updater puts the scaler in charge of an iteration.
Then each `backward()` scales its seed and unscales its results, and each optimizer asks before it steps, so
the code in between never sees a scaled gradient.
"""

import math
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from trainref.amp.schedule import ScaleSchedule
from trainref.arguments import check_type, flag
from trainref.device import is_half
from trainref.device.dtypes import float32
from trainref.optimizer import Optimizer
from trainref.optimizer.optimizer import STEP_CHANGES
from trainref.tensor import Tensor, autocast, capturing
from trainref.tensor.core import GradientReducer, tick
from trainref.tensor.dispatch import cast, common_device
from trainref.tensor.engine import unscaled
from trainref.tensor.grad_mode import mode

_FIELDS = [each.name for each in fields(ScaleSchedule)]

# Every enabled scaler, so that a snapshot can tell when it is missing one.
live_scalers: "weakref.WeakSet[GradScaler]" = weakref.WeakSet()


class GradScaler:
    """Use it as `scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()`.

    The scale is multiplied by `incr_ratio` after `incr_every_n_steps` good steps in a row, and by
    `decr_ratio` after `decr_every_n_nan_or_inf` skipped ones. On several ranks, all skip the same steps.
    With `enable=False` it scales and skips nothing.
    """

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2.0**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        self._enable = flag("enable", enable)
        self._schedule = self._given = ScaleSchedule(
            init_loss_scaling,
            incr_ratio,
            decr_ratio,
            incr_every_n_steps,
            decr_every_n_nan_or_inf,
            use_dynamic_loss_scaling,
        ).checked()
        self._init_loss_scaling = self._given.scale
        # The thread and the time of the last update that no `state_dict` has seen.
        self._unsaved_update: tuple[int, int] | None = None
        self._begin_step()
        if self._enable:
            live_scalers.add(self)

    def _begin_step(self) -> None:
        # Whether any gradient has overflowed since the last update. None if none was checked.
        self._found_inf: bool | None = None
        self._overflows: dict[Optimizer, bool] = {}
        self._stepped: set[Optimizer] = set()
        self._unscaled: set[Tensor] = set()
        self._reducer: GradientReducer | None = None
        self._has_local_check = False

    def scale(self, var: Tensor) -> Tensor:
        """Return the loss times the scale, in float32 if it was half precision."""
        check_type("the loss", var, Tensor)
        if not self._enable or self._is_in_charge():
            return var
        if (recorder := capturing.current.recorder) is not None and recorder.takes_calls:
            scaled: Tensor = recorder.add_call(GradScaler.scale, (self, var), (), lambda: _scaled(var, 1.0))
            return scaled
        capturing.refuse("GradScaler.scale()")
        mode.has_scaled_loss = True
        if not self._overflows:
            self._unscaled.clear()
        return _scaled(var, self._schedule.scale)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, so that you can read or change them. `step` does it otherwise.

        Half-precision gradients become float32. On several ranks, all call this together.
        """
        check_type("optimizer", optimizer, Optimizer, "an Optimizer")
        if not self._enable or self._is_in_charge():
            return
        if capturing.defer(GradScaler.unscale_, self, optimizer, changes=_CHANGES):
            return
        capturing.refuse("a GradScaler's step")
        if optimizer in self._overflows:
            done = "step()" if optimizer in self._stepped else "unscale_()"
            raise RuntimeError(f"unscale_() after {done} would divide the gradients twice; call update()")
        with np.errstate(all="ignore"):
            reducers = optimizer._reduce_gradients()
            for gradient in optimizer._gradients():
                if gradient not in self._unscaled:  # two optimizers may share a parameter
                    gradient.array = unscaled(gradient.array, self._schedule.scale)
                    self._unscaled.add(gradient)
        self._overflows[optimizer] = self._check(optimizer, reducers)

    def step(self, optimizer: Optimizer) -> None:
        """Step the optimizer on the unscaled gradients, unless one of them is NaN or infinite."""
        check_type("optimizer", optimizer, Optimizer, "an Optimizer")
        if not self._enable or self._is_in_charge():
            optimizer.step()
            return
        if capturing.defer(GradScaler.step, self, optimizer, changes=_CHANGES):
            return
        if optimizer in self._stepped:
            raise RuntimeError("step() has already been called for this optimizer; call update() in between")
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        if not self._overflows[optimizer]:
            optimizer.step()
        # As in Paddle, a fixed scale needs no update(). Another optimizer may yet step on these gradients.
        if not self._schedule.use_dynamic_loss_scaling and self._stepped == self._overflows.keys():
            done = self._unscaled
            self._end_step()
            self._unscaled = done

    def update(self) -> None:
        """Adjust the scale. Call it once, after all optimizers' steps."""
        if not self._enable or self._is_in_charge():
            return
        if capturing.defer(GradScaler.update, self, changes=_CHANGES):
            return
        if self._found_inf is not None:
            self._end_step()
        elif self._schedule.use_dynamic_loss_scaling:
            raise RuntimeError("update() has no step to learn from; call scaler.step(optimizer) first")

    def minimize(self, optimizer: Optimizer, loss: Tensor) -> None:
        """Run `backward()` on the scaled `loss` unless it has run, and then `step` and `update`."""
        if not self._enable:
            optimizer.minimize(loss)
            return
        if capturing.defer(GradScaler.minimize, self, optimizer, loss, changes=_CHANGES):
            return
        capturing.refuse("GradScaler.minimize()")
        check_type("the loss", loss, Tensor)
        if loss.node is None or not loss.node.has_run_backward:
            loss.backward()
        self.step(optimizer)
        self.update()

    def _check(self, optimizer: Optimizer, reducers: list[GradientReducer]) -> bool:
        """Return whether a gradient has overflowed on any rank. A GPU makes the host wait here."""
        gradients = optimizer._gradients()
        overflowed = False
        if gradients:
            device = common_device(gradients, "the gradients")
            with np.errstate(all="ignore"):
                squares = device.kernels.sum_of_squares([gradient.array for gradient in gradients])
            overflowed = not math.isfinite(device.download(squares).item())
        if reducers:
            self._reducer = reducers[0]
            overflowed = self._on_any_rank(reducers[0], overflowed)
        else:
            self._has_local_check = True
        self._found_inf = bool(self._found_inf) or overflowed
        return overflowed

    def _on_any_rank(self, reducer: GradientReducer, overflowed: bool) -> bool:
        votes = reducer.all_gather("a GradScaler's check", (overflowed, self._schedule.scale))
        if len(set(scales := [scale for _, scale in votes])) > 1:
            raise RuntimeError(f"the ranks' loss scales differ: {scales}. Give each the same scaler state")
        return any(vote for vote, _ in votes)

    def _end_step(self) -> None:
        overflowed = bool(self._found_inf)
        if self._reducer is not None and self._has_local_check:
            overflowed = self._on_any_rank(self._reducer, overflowed)
        self._begin_step()
        mode.has_scaled_loss = False
        self._schedule = self._schedule.after(overflowed)
        self._unsaved_update = threading.get_ident(), tick()

    # In charge of an updater's iteration

    @contextmanager
    def _in_charge(self) -> Iterator[None]:
        outer, mode.scaler = mode.scaler, self
        try:
            yield
        except BaseException:
            self._begin_step()
            raise
        finally:
            mode.scaler = outer

    def _is_in_charge(self) -> bool:
        if mode.scaler not in (None, self):
            raise RuntimeError(
                "the updater scales the loss already, with another GradScaler. "
                "Pass yours to it: StandardUpdater(..., scaler=scaler)"
            )
        return mode.scaler is self

    def _allows_step(self, optimizer: Optimizer, reducers: list[GradientReducer]) -> bool:
        return not self._check(optimizer, reducers)

    # State

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, the settings and the counters in Paddle's layout. It is empty if disabled."""
        if not self._enable:
            return {}
        self._unsaved_update = None
        state = asdict(self._schedule) | {"scale": np.array([self._schedule.scale], np.float32)}
        return state if self._found_inf is None else state | {"found_inf": self._found_inf}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state, ours or Paddle's. One that does not fit raises, and then nothing has changed."""
        if self._enable:
            self._schedule = _read(state_dict)
            self._init_loss_scaling = self._schedule.scale
            self._begin_step()
            self._found_inf = state_dict.get("found_inf")

    set_state_dict = load_state_dict

    def _snapshot_state(self) -> dict[str, Any]:
        return self.state_dict() | {"scale": self._schedule.scale, "arguments": asdict(self._given)}

    def _resumed_state(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a snapshot's state with the arguments that the script has changed since. It may raise."""
        _read(state)
        earlier = state.get("arguments", {})
        edited = {
            key: value for key, value in asdict(self._given).items() if earlier.get(key, value) != value
        }
        if self._given.use_dynamic_loss_scaling:
            edited.pop("scale", None)
        elif edited.keys() & {"scale", "use_dynamic_loss_scaling"}:
            edited |= {"scale": self._given.scale, "decr_count": 0}
        return {**state, **edited}

    # Settings

    def get_scale(self) -> float:
        """Return the scale that the next loss gets."""
        return self._schedule.scale if self._enable else 1.0

    def is_enable(self) -> bool:
        return self._enable

    def is_use_dynamic_loss_scaling(self) -> bool:
        return self._enable and self._schedule.use_dynamic_loss_scaling

    def get_init_loss_scaling(self) -> float:
        """Return the scale that was last given, set or loaded."""
        return self._init_loss_scaling if self._enable else 1.0

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """Set the scale, between two steps."""
        self._set(scale=new_init_loss_scaling)
        self._init_loss_scaling = self._schedule.scale

    def get_incr_ratio(self) -> float:
        return self._schedule.incr_ratio

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        self._set(incr_ratio=new_incr_ratio)

    def get_decr_ratio(self) -> float:
        return self._schedule.decr_ratio

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        self._set(decr_ratio=new_decr_ratio)

    def get_incr_every_n_steps(self) -> int:
        return self._schedule.incr_every_n_steps

    def set_incr_every_n_steps(self, new_incr_every_n_steps: int) -> None:
        self._set(incr_every_n_steps=new_incr_every_n_steps)

    def get_decr_every_n_nan_or_inf(self) -> int:
        return self._schedule.decr_every_n_nan_or_inf

    def set_decr_every_n_nan_or_inf(self, new_decr_every_n_nan_or_inf: int) -> None:
        self._set(decr_every_n_nan_or_inf=new_decr_every_n_nan_or_inf)

    def _set(self, **changes: Any) -> None:
        self._schedule = replace(self._schedule, **changes).checked()


_CHANGES = (*STEP_CHANGES, (GradScaler, "_schedule"), (GradScaler, "_found_inf"))


def _scaled(loss: Tensor, scale: float) -> Tensor:
    with autocast.suspended():
        return (cast(loss, float32) if is_half(loss.dtype) else loss) * scale


def _read(state: Mapping[str, Any]) -> ScaleSchedule:
    check_type("a GradScaler's state", state, Mapping)
    if not state:
        raise ValueError("the GradScaler's state is empty, as that of a disabled one is")
    if missing := [key for key in _FIELDS if key not in state]:
        raise ValueError(f"the GradScaler's state lacks {missing}; it has {list(state)}")
    values = {key: state[key] for key in _FIELDS} | {"scale": np.asarray(state["scale"]).item()}
    return ScaleSchedule(**values).checked()
