"""Follows the training loop through the frameworks' hooks, and sends what it sees.

A "pass" event follows each backward pass, and a "step" event each optimizer step. Only a detailed step has
passes and fingerprints: those from the start until the budget is spent, and those just after a save.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import channel
from . import digests, generators, search
from .framework import Framework
from .inventory import Inventory

_BUDGET = 15_000
"""In values read. It is no time limit, so that the same steps are detailed on a loaded machine."""
_STEPS_AFTER_A_SAVE = 2
_MAX_PASSES = 64
_MAX_CALLS = 3
_MAX_INPUTS = 32
_MAX_TRAIL = 64


class Watcher:
    """A hook calls its methods through `quietly`."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self._made: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.is_detailed = True
        self.is_busy = False
        """Whether a module, a loader or a backward pass is running. Calls inside those are not followed."""
        self.rows: list[int] | None = None
        """Those of the latest batch that a data loader gave."""
        self.has_workers = self._has_stepped = False
        self._work, self._detailed_left = 0, _STEPS_AFTER_A_SAVE
        self._state_reads = self._usual_state_reads = 0
        self._generators: dict[str, Any] | None = None
        self._random: dict[str, str] = {}
        self._begin_step()

    def _begin_step(self) -> None:
        self._step: dict[str, Any] = {}
        self._holders: dict[str, dict[str, Any]] = {}
        self._called: set[int] = set()
        self._drawn: dict[str, list[str]] = {}
        self._trail = {name: [state] for name, state in self._random.items()}
        self._phase, self._passes = "script", 0
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._pass: dict[str, Any] = {}
        self._calls: list[tuple[dict[str, Any], bool, list[bool]]] = []

    def quietly(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A failure leaves a gap in the record, and never reaches the job."""
        try:
            return method(*arguments)
        except Exception as error:
            if search.is_from_signal_handler(error):
                raise
            return None

    def follows(self) -> bool:
        return self.is_detailed and not self.is_busy and threading.current_thread() is threading.main_thread()

    def register(self, value: Any) -> None:
        """Remember, weakly, an object that only a library may hold, and the script's line that made it."""
        if id(value) not in self._made:
            frames = [each for each in search.script_frames() if each.f_code.co_name != "__init__"]
            place = search.place_of(frames[-1].f_code, frames[-1].f_lineno) if frames else ""
            self._remember(value, place)

    def _remember(self, value: Any, place: str) -> None:
        forget = functools.partial(self._made.pop, id(value))
        self._made.setdefault(id(value), (weakref.ref(value, forget), place))

    def _inventory(self) -> Inventory:
        made = [(reference(), place) for reference, place in list(self._made.values())]
        inventory = Inventory(self._framework, [each for each in made if each[0] is not None])
        # A generator cannot be held weakly. These are let go at the next look.
        self._generators = inventory.generators()
        self._holders |= inventory.holders
        return inventory

    def _read(self, inventory: Inventory, with_weights: bool) -> dict[str, Any]:
        state = inventory.read(with_weights)
        self._holders |= inventory.holders
        self._work += inventory.work
        return state

    def note_draws(self, phase: str = "") -> None:
        """Attribute the draws since the last look to a phase: script, seed, data, forward or evaluation."""
        if self._generators is None:
            self._inventory()
        states = self._framework.generators()
        for name, generator in (self._generators or {}).items():
            states[name] = generators.state_of(generator)
        for name, (state, size) in states.items():
            self._holders.setdefault(name, {"kind": "generator", "type": "", "place": ""})
            self._step.setdefault("sizes", {})[name] = size
            if name in self._random and state != self._random[name]:
                phases = self._drawn.setdefault(name, [])
                phases += {phase or self._phase} - set(phases)
            trail = self._trail.setdefault(name, [])
            if state not in trail[-1:]:
                trail.append(state)
                del trail[_MAX_TRAIL:-_MAX_TRAIL]
        self._random = {name: state for name, (state, _) in states.items()}
        self._work += len(states)

    def may_save(self) -> None:
        """A module's state_dict() or a barrier is a sign of a save, unless every step has as many."""
        self._state_reads += 1
        if self._state_reads > self._usual_state_reads:
            self.saves()

    def saves(self) -> None:
        self._detailed_left = _STEPS_AFTER_A_SAVE
        if not self.is_detailed:
            self.is_detailed = True
            self.note_draws()

    def loads(self) -> None:
        """What a restart draws after loading the weights, such as a shuffle, is part of its first step."""
        if not self._has_stepped:
            self._generators, self._random = None, {}
            self._begin_step()
            self.note_draws()

    def before_call(self, module: Any, arguments: Any) -> list[bool] | None:
        """For an outermost module. Return the list for `after_call`, or None if it has no state."""
        framework = self._framework
        if next(iter(framework.members(module)), None) is None:
            return None
        self._remember(module, "")
        self._called.add(id(module))
        reached: list[bool] = []
        is_training, learns = bool(module.training), framework.records_gradients()
        # A call may be a warm-up or an evaluation. Only the backward pass shows which one trains.
        is_candidate = learns and sum(mode == is_training for _, mode, _ in self._calls) < _MAX_CALLS
        if self._passes < _MAX_PASSES and (is_candidate or "earliest" not in self._pass):
            state = self._read(inventory := self._inventory(), with_weights=False)
            self._step.setdefault("numbers", inventory.numbers())
            self._pass.setdefault("earliest", state)
            self.note_draws()
            if is_candidate:
                inputs = [framework.fingerprint(each) for each in self._tensors(arguments)][:_MAX_INPUTS]
                batch = digests.combined(inputs) if inputs else None
                call = {
                    "state": state,
                    "random": self._random,
                    "batch": batch,
                    "has_workers": self.has_workers,
                }
                self._calls.append(
                    (
                        call | {"rows": digests.combined(self.rows) if self.rows else None},
                        is_training,
                        reached,
                    )
                )
        else:
            self.note_draws()
        return reached

    def after_call(self, module: Any, output: Any, reached: list[bool]) -> None:
        learns = self._framework.records_gradients()
        self.note_draws("forward" if learns or module.training else "evaluation")
        if learns and module.training:
            self._phase = "forward"
        if self._calls and self._calls[-1][2] is reached:
            for each in self._tensors(output):
                self._framework.on_backward(each, reached)

    def _tensors(self, value: Any, depth: int = 4) -> Iterator[Any]:
        if issubclass(type(value), self._framework.tensor):
            yield value
        elif depth:
            entries = search.items(value, _MAX_INPUTS)
            for _, each in list(search.attributes(value).items()) if entries is None else entries:
                yield from self._tensors(each, depth - 1)

    def before_backward(self) -> None:
        if self._passes >= _MAX_PASSES:
            return
        framework, inventory = self._framework, self._inventory()
        self.note_draws()
        self._pass["pending"] = [
            each.name
            for each in inventory.of_class(framework.optimizer)
            if any(
                x.grad is not None and not framework.is_zero(x.grad) for x in framework.parameters(each.value)
            )
        ]
        self._pass |= {"state": self._read(inventory, with_weights=False), "random": self._random}

    def after_backward(self) -> None:
        if "pending" in self._pass:
            call = next((call for call, _, reached in self._calls if reached), {})
            channel.send("pass", self._pass | call)
        self._passes += 1
        self._begin_pass()

    def before_step(self, optimizer: Any) -> None:
        self._remember(optimizer, "")
        parameters = self._framework.parameters(optimizer)
        sample = parameters[:: len(parameters) // 3 + 1] + parameters[-1:]
        self._step["weights"] = digests.combined([self._framework.fingerprint(each) for each in sample])
        if self.is_detailed:
            inventory = self._inventory()
            self._step["state"] = self._read(inventory, with_weights=True)
            self._step.setdefault("numbers", inventory.numbers())
            modules = inventory.of_class(self._framework.module)
            self._step["called"] = [each.name for each in modules if id(each.value) in self._called]
            found = inventory.of_class(self._framework.optimizer)
            self._step["stepper"] = next(each.name for each in found if each.value is optimizer)

    def after_step(self, optimizer: Any) -> None:
        framework = self._framework
        try:
            if "state" in self._step:
                self.note_draws("forward")
                gradients = [each.grad for each in framework.parameters(optimizer) if each.grad is not None]
                self._work += len(gradients)
                self._step |= {
                    "gradients": digests.combined([framework.fingerprint(each) for each in gradients]),
                    "loop": search.loop_owner(),
                    "holders": self._holders,
                    "drawn": self._drawn,
                    "trail": self._trail,
                }
        finally:
            step = self._step if "trail" in self._step else {"weights": self._step.get("weights")}
            place = self._made[id(optimizer)][1]
            shapes = [tuple(each.shape) for each in framework.parameters(optimizer)[:4]]
            role = f"{type(optimizer).__name__} {place} {shapes}"
            channel.send("step", step | {"rank": framework.rank(), "optimizer": role})
            self._has_stepped, self.rows = True, None
            self._detailed_left -= 1
            self.is_detailed = self._detailed_left > 0 or self._work < _BUDGET
            self._usual_state_reads, self._state_reads = self._state_reads, 0
            if not self.is_detailed:
                self._generators, self._random = None, {}
            self._begin_step()
