"""The suite's `Net` in plain JAX, trained by optax."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from trainconform.backend import Array, Plan

State = dict[str, Any]


class Model:
    """Pure functions of a state, which has the weights, Adam's state and dropout's key."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._schedule = optax.constant_schedule(plan.learning_rate)
        if plan.halve_every:
            self._schedule = optax.exponential_decay(
                plan.learning_rate, plan.halve_every, 0.5, staircase=True
            )
        self._adam = optax.adam(self._schedule)
        self.start, self.step, self.observe = map(jax.jit, (self._start, self._step, self._observe))

    def _start(self, weights: Any) -> State:
        return {"weights": weights, "adam": self._adam.init(weights), "key": jax.random.key(self._plan.seed)}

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
        return {"weights": optax.apply_updates(state["weights"], updates), "adam": adam, "key": key}
