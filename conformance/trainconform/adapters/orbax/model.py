"""The suite's `Net` in plain JAX, trained by optax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainconform.adapters.jax_cache import SharedJit
from trainconform.backend import Array, Plan

State = dict[str, Any]


class Model:
    """Pure functions of a state, which has the weights, optax's states and dropout's key."""

    def __init__(self, plan: Plan, is_timed: bool = False) -> None:
        self._plan = plan
        self._schedule = optax.constant_schedule(plan.learning_rate)
        if plan.halve_every:
            self._schedule = optax.exponential_decay(
                plan.learning_rate, plan.halve_every, 0.5, staircase=True
            )
        self._adam = optax.adam(self._schedule)
        self._ema = optax.ema(plan.average) if plan.average else None
        constants = plan.learning_rate, plan.halve_every, plan.dropout, plan.average, plan.seed
        # SharedJit spares a start its tracing, and slows each call. A benchmark must see neither.
        self.start, self.step, self.observe = (
            jax.jit(each) if is_timed else SharedJit(each, constants)
            for each in (self._start, self._step, self._observe)
        )

    def _start(self, weights: Any) -> State:
        state = {"weights": weights, "adam": self._adam.init(weights), "key": jax.random.key(self._plan.seed)}
        return state | ({"ema": self._ema.init(weights)} if self._ema else {})

    def average(self, state: State) -> Any:
        """What `optax.ema` returned at the last update: its state, less the bias of starting from zero."""
        if not self._ema or not state["ema"].count:
            return None
        count, biased = state["ema"]
        return jax.device_get(optax.tree.bias_correction(biased, self._plan.average, count))

    def _drop(self, values: Any, key: Any) -> Any:
        kept = 1 - self._plan.dropout
        return values * jax.random.bernoulli(key, kept, values.shape) / kept if kept < 1 else values

    def _observe(self, state: State) -> tuple[Any, Any, Any]:
        """The count of updates, the learning rate and dropout's draws."""
        count = state["adam"][-1].count
        return count, self._schedule(count), self._drop(jnp.ones(32), state["key"])

    def _step(self, state: State, inputs: Array, targets: Array) -> State:
        key, now = jax.random.split(state["key"]) if self._plan.dropout else (state["key"], None)

        def loss(weights: Any) -> Any:
            hidden = self._drop(jnp.tanh(inputs @ weights["w0"] + weights["b0"]), now)
            return jnp.mean(jnp.square(hidden @ weights["w1"] + weights["b1"] - targets))

        updates, adam = self._adam.update(jax.grad(loss)(state["weights"]), state["adam"])
        weights = optax.apply_updates(state["weights"], updates)
        averaged = {"ema": self._ema.update(weights, state["ema"])[1]} if self._ema else {}
        return {"weights": weights, "adam": adam, "key": key, **averaged}
